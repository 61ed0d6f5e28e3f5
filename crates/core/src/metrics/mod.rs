//! Metrics that are exact over batches and ranks, and the latest value of everything logged.
//!
//! A mean of per-batch recalls is not the recall. A [`Metric`] keeps the counts behind its value, so
//! its parts can be merged in any grouping:
//!
//! ```
//! # use burn::prelude::*;
//! # use fulmen_core::Step;
//! use fulmen_core::metrics::{Accuracy, Classes, F1};
//!
//! fn score(step: &mut Step, logits: Tensor<2>, labels: Tensor<1, Int>) {
//!     let classes = Classes::from_logits(logits, labels);
//!     step.track("val_acc", Accuracy::default(), classes.clone());
//!     step.track("val_f1", F1::macro_average(), classes);
//! }
//! ```

mod aggregator;
mod auroc;
mod classification;
mod latest;
mod means;
mod regression;

pub(crate) use aggregator::{Aggregator, Entry, Parts, Reading};
use anyhow::Result;
pub use auroc::Auroc;
pub use classification::{Accuracy, Classes, F1, Precision, Recall};
pub use latest::{Metrics, Mode, Monitor};
pub use means::{Mean, Perplexity};
pub use regression::{Mae, R2, Rmse};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A figure over many batches. It is serialized to reach other ranks and checkpoints.
pub trait Metric: Serialize + DeserializeOwned + Send + 'static {
    /// What one micro-batch contributes. It is held until the next log step, so keep it small.
    type Input: Send + 'static;

    /// Takes in one micro-batch. The trainer defers this call, so it may read from the device.
    fn update(&mut self, input: Self::Input) -> Result<()>;

    /// Takes in everything that `other` has seen.
    fn merge(&mut self, other: Self);

    /// The value for everything seen so far.
    fn compute(&self) -> f64;
}
