//! Metrics of predicted against actual classes.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use burn::tensor::{Int, Tensor};
use serde::{Deserialize, Serialize};

use super::{Mean, Metric};

/// A micro-batch's predicted and actual classes.
#[derive(Clone)]
pub struct Classes {
    predicted: Tensor<1, Int>,
    actual: Tensor<1, Int>,
}

impl Classes {
    /// One predicted and one actual class for each item.
    pub fn new(predicted: Tensor<1, Int>, actual: Tensor<1, Int>) -> Self {
        Self { predicted, actual }
    }

    /// Predicts the class with the highest score in each row of `[items, classes]`.
    pub fn from_logits(logits: Tensor<2>, actual: Tensor<1, Int>) -> Self {
        Self::new(logits.without_autodiff().argmax(1).squeeze_dim(1), actual)
    }

    /// The same, but predicts the actual class wherever it is among the `k` highest, so that [`Accuracy`] is the
    /// top-k accuracy. It suits no other metric. Of equal scores the earlier class comes first.
    #[doc(alias("top_k", "TopKAccuracy"))]
    pub fn from_top_k(logits: Tensor<2>, actual: Tensor<1, Int>, k: usize) -> Result<Self> {
        let (logits, [items, classes]) = (logits.clone().without_autodiff(), logits.dims());
        ensure!((1..=classes).contains(&k), "there is no top {k} of {classes} classes; give 1 to {classes}");
        ensure!(actual.dims() == [items], "{items} predictions for {} labels", actual.dims()[0]);
        let labels = actual.clone().without_autodiff().unsqueeze_dim::<2>(1).expand([items, classes]);
        let columns = Tensor::<1, Int>::arange(0..classes as i64, (&labels.device(), labels.dtype()));
        let columns = columns.unsqueeze_dim::<2>(0).expand([items, classes]);
        // A mask, since a gather would fail on a label that is no class. That label then has no hit.
        let is_actual = columns.clone().equal(labels.clone());
        let own =
            logits.clone().mask_fill(is_actual.clone().bool_not(), 0.0).sum_dim(1).expand([items, classes]);
        // Counting the classes behind it, and not those ahead, gives a NaN no hit.
        let is_tied_behind = logits.clone().equal(own.clone()).bool_and(columns.greater_equal(labels));
        let is_behind = logits.clone().lower(own).bool_or(is_tied_behind);
        let is_hit =
            is_behind.int().sum_dim(1).greater_scalar((classes - k) as i64).bool_and(is_actual.any_dim(1));
        let Self { predicted, actual } = Self::from_logits(logits, actual);
        Ok(Self::new(predicted.mask_where(is_hit.squeeze_dim(1), actual.clone()), actual))
    }

    fn read(self) -> Result<impl Iterator<Item = (i64, i64)>> {
        let (predicted, actual) =
            (self.predicted.try_into_vec_as::<i64>()?, self.actual.try_into_vec_as::<i64>()?);
        ensure!(
            predicted.len() == actual.len(),
            "{} predictions for {} labels",
            predicted.len(),
            actual.len()
        );
        Ok(predicted.into_iter().zip(actual))
    }
}

/// The fraction of items whose class was predicted.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Accuracy(Mean);

impl Metric for Accuracy {
    type Input = Classes;

    fn update(&mut self, classes: Classes) -> Result<()> {
        classes.read()?.for_each(|(predicted, actual)| self.0.add(f64::from(predicted == actual), 1.0));
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    fn compute(&self) -> f64 {
        self.0.compute()
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Counts {
    correct: u64,
    predicted: u64,
    actual: u64,
}

/// Counts for every class that has been predicted or seen.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct ClassCounts {
    only: Option<i64>,
    classes: BTreeMap<i64, Counts>,
}

impl ClassCounts {
    fn add(&mut self, class: i64, more: Counts) {
        let counts = self.classes.entry(class).or_default();
        counts.correct += more.correct;
        counts.predicted += more.predicted;
        counts.actual += more.actual;
    }

    /// The mean over the chosen classes of a ratio, in which 0/0 counts as 0.
    fn mean(&self, ratio: impl Fn(&Counts) -> (u64, u64)) -> f64 {
        let chosen = self.classes.iter().filter(|(class, _)| self.only.is_none_or(|only| only == **class));
        let ratios: Vec<_> = chosen.map(|(_, counts)| ratio(counts)).collect();
        let sum = ratios.iter().fold(0.0, |sum, &(part, whole)| sum + part as f64 / whole.max(1) as f64);
        sum / ratios.len().max(1) as f64
    }
}

macro_rules! per_class_metric {
    ($(#[$doc:meta])* $name:ident, $ratio:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub struct $name(ClassCounts);

        impl $name {
            /// The value for one class, such as the positive one of two. It is 0 where it is 0/0.
            pub fn of_class(class: i64) -> Self {
                Self(ClassCounts { only: Some(class), classes: BTreeMap::new() })
            }

            /// The plain mean over the classes that were predicted or seen.
            pub fn macro_average() -> Self {
                Self(ClassCounts { only: None, classes: BTreeMap::new() })
            }
        }

        impl Metric for $name {
            type Input = Classes;

            fn update(&mut self, classes: Classes) -> Result<()> {
                for (predicted, actual) in classes.read()? {
                    self.0.add(predicted, Counts { correct: 0, predicted: 1, actual: 0 });
                    self.0.add(actual, Counts { correct: u64::from(predicted == actual), predicted: 0, actual: 1 });
                }
                Ok(())
            }

            fn merge(&mut self, other: Self) {
                other.0.classes.into_iter().for_each(|(class, counts)| self.0.add(class, counts));
            }

            fn compute(&self) -> f64 {
                self.0.mean($ratio)
            }
        }
    };
}

per_class_metric!(
    /// The fraction of a class's predictions that were right.
    Precision,
    |counts| (counts.correct, counts.predicted)
);
per_class_metric!(
    /// The fraction of a class's items that were found.
    Recall,
    |counts| (counts.correct, counts.actual)
);
per_class_metric!(
    /// The harmonic mean of a class's precision and recall.
    F1,
    |counts| (2 * counts.correct, counts.predicted + counts.actual)
);
