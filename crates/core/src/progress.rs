//! Where a run stands, and why it stopped.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Span;
use crate::error::{Result, refuse};
use crate::suggest::suggest;

/// How far training has come. It is the same on every rank, and it is saved whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub(crate) global_step: u64,
    pub(crate) epoch: u64,
    pub(crate) step_in_epoch: u64,
    /// The place in the epoch's order at which the next global batch starts.
    pub(crate) position: u64,
    pub(crate) items: u64,
    pub(crate) counters: BTreeMap<String, u64>,
    pub(crate) elapsed: Duration,
}

impl Progress {
    /// Global batches finished, skipped ones included.
    pub fn global_step(&self) -> u64 {
        self.global_step
    }

    /// The running epoch, from 0, which is also the number of epochs finished. It advances just
    /// after `on_train_epoch_end`.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Global batches finished in the running epoch.
    pub fn step_in_epoch(&self) -> u64 {
        self.step_in_epoch
    }

    /// Training items seen, over all ranks and epochs.
    pub fn items(&self) -> u64 {
        self.items
    }

    /// The totals of the counters kept with [`Step::count`](crate::Step::count), over all ranks.
    pub fn counters(&self) -> impl Iterator<Item = (&str, u64)> {
        self.counters.iter().map(|(name, &total)| (name.as_str(), total))
    }

    /// One counter's total, once it has been counted. `items` is always there.
    pub fn counter(&self, name: &str) -> Option<u64> {
        self.counters.get(name).copied().or((name == "items").then_some(self.items))
    }

    /// Time spent in `fit` up to the last step, by rank 0's clock and summed over resumes.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// Whether training has lasted at least `span`.
    pub fn reached(&self, span: &Span) -> bool {
        self.measured_in(span) >= span.amount()
    }

    /// Whether a multiple of `interval` was passed since `earlier`.
    pub(crate) fn crossed(&self, interval: &Span, earlier: &Self) -> bool {
        let multiples = |progress: &Self| progress.measured_in(interval).checked_div(interval.amount());
        multiples(self) > multiples(earlier)
    }

    /// Refuses a span in a counter that no step has counted, since it would never end.
    pub(crate) fn require_unit(&self, span: &Span) -> Result<()> {
        if let Span::Counted(_, name) = span
            && self.counter(name).is_none()
        {
            let known = self.counters().map(|(name, _)| name).chain(["steps", "epochs", "items"]);
            refuse!("`{span}` is in a unit that the training step does not count; {}", suggest(name, known));
        }
        Ok(())
    }

    pub(crate) fn measured_in(&self, span: &Span) -> u128 {
        match span {
            Span::Steps(_) => self.global_step.into(),
            Span::Epochs(_) => self.epoch.into(),
            Span::Counted(_, name) => self.counter(name).unwrap_or(0).into(),
            Span::Time(_) => self.elapsed.as_nanos(),
        }
    }
}

/// What the trainer is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Training.
    Fit,
    /// The few validation batches before training, whose results are dropped.
    SanityCheck,
    /// Validation, inside `fit` or by itself.
    Validate,
    /// Testing.
    Test,
    /// Predicting.
    Predict,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fit => "training",
            Self::SanityCheck => "sanity check",
            Self::Validate => "validation",
            Self::Test => "test",
            Self::Predict => "prediction",
        })
    }
}

/// Why `fit` stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// `max_steps`, `max_epochs`, `max_time` or a `stop_after` budget was reached.
    Limit(Span),
    /// A hook asked for it, with this reason, or the caller finished its own loop.
    Requested(String),
    /// This signal arrived at some rank. A command line exits with 128 plus the number.
    Signal(i32),
    /// The weight or buffer at this path is no longer finite. Nothing was saved after that was noticed.
    Diverged(String),
}

impl StopReason {
    pub(crate) fn by_the_caller() -> Self {
        Self::Requested("finished by the caller".to_owned())
    }
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Limit(span) => write!(f, "reached the limit of {span}"),
            Self::Requested(reason) => f.write_str(reason),
            Self::Signal(number) => write!(f, "received signal {number}"),
            Self::Diverged(path) => write!(f, "diverged: `{path}` is not finite; detect_anomaly finds where"),
        }
    }
}
