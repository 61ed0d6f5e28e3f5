//! Labelled rows of numbers.

use std::collections::HashMap;

/// The rows of a [`Csv`](super::Csv) file. A label `L` is the index of a class, or a value.
#[derive(Clone, Debug, PartialEq)]
pub struct Table<L> {
    features: Vec<f32>,
    labels: Vec<L>,
    classes: Vec<String>,
}

impl<L: Copy> Table<L> {
    /// Features in a row; at least 1.
    pub fn width(&self) -> usize {
        self.features.len() / self.labels.len()
    }

    /// Each row's features and its label. There is at least one.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = (&[f32], L)> {
        self.features.chunks(self.width()).zip(self.labels.iter().copied())
    }
}

impl Table<f32> {
    pub(super) fn of_values(features: Vec<f32>, labels: Vec<f32>) -> Self {
        Self { features, labels, classes: Vec::new() }
    }
}

impl Table<usize> {
    /// What the labels stand for: numbers by value, and then texts. There are 2 to 10,000.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    pub(super) fn labels(&self) -> &[usize] {
        &self.labels
    }

    /// A class's index must not depend on the order of the rows.
    pub(super) fn with_sorted_classes(
        features: Vec<f32>,
        labels: &[usize],
        classes: HashMap<String, usize>,
    ) -> Self {
        let mut classes: Vec<_> = classes.into_iter().collect();
        classes.sort_by_cached_key(|(name, _)| name.parse::<i64>().map_err(|_| name.clone()));
        let mut sorted = vec![0; classes.len()];
        classes.iter().enumerate().for_each(|(index, &(_, seen))| sorted[seen] = index);
        Self {
            features,
            labels: labels.iter().map(|&seen| sorted[seen]).collect(),
            classes: classes.into_iter().map(|(name, _)| name).collect(),
        }
    }
}
