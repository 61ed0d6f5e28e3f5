//! Labelled rows of numbers.

/// The rows of a [`Csv`](super::Csv) file. A label `L` is the index of a class, or a value.
#[derive(Clone, Debug, PartialEq)]
pub struct Table<L> {
    features: Vec<f32>,
    labels: Vec<L>,
    classes: Vec<String>,
}

impl<L: Copy> Table<L> {
    pub(super) fn new(features: Vec<f32>, labels: Vec<L>, classes: Vec<String>) -> Self {
        Self { features, labels, classes }
    }

    /// Features in a row; at least 1.
    pub fn width(&self) -> usize {
        self.features.len() / self.labels.len()
    }

    /// Each row's features and its label. There is at least one.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = (&[f32], L)> {
        self.features.chunks(self.width()).zip(self.labels.iter().copied())
    }
}

impl Table<usize> {
    /// What the labels stand for: numbers by value, and then texts. There are 2 to 10,000.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }
}
