//! What hooks ask of the trainer, which it carries out between two steps.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::metrics::Monitor;

/// What has been asked for since the last step ended.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Requests {
    /// A callback's key and its reason to stop. With no reason, it withdraws that callback's request.
    pub(crate) stops: Vec<(String, Option<String>)>,
    pub(crate) signal: Option<i32>,
    /// A value was logged that is not finite.
    pub(crate) may_have_diverged: bool,
    pub(crate) checkpoints: BTreeSet<String>,
    pub(crate) weights: BTreeSet<String>,
    pub(crate) labels: BTreeMap<String, Label>,
    pub(crate) removals: BTreeSet<String>,
}

impl Requests {
    pub(crate) fn merge(mut self, mut other: Self) -> Self {
        // A withdrawal on one rank must not undo another's request.
        other.stops.retain(|(_, reason)| reason.is_some() || self.stops.is_empty());
        self.stops.extend(other.stops);
        self.checkpoints.extend(other.checkpoints);
        self.weights.extend(other.weights);
        self.removals.extend(other.removals);
        other.labels.extend(self.labels);
        Self {
            signal: self.signal.or(other.signal),
            may_have_diverged: self.may_have_diverged || other.may_have_diverged,
            labels: other.labels,
            ..self
        }
    }

    pub(crate) fn saves(&self) -> bool {
        !self.checkpoints.is_empty() || !self.weights.is_empty()
    }
}

/// A request to stop that has not been withdrawn. It waits for `min_epochs` and `min_steps`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StopRequest {
    /// The key of its callback. Checkpoints of the first release do not record that.
    pub(crate) owner: Option<String>,
    pub(crate) reason: String,
}

/// Why a checkpoint is kept under one of its names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Label {
    /// The key of the callback that ranks it among others. A best checkpoint has none.
    pub owner: Option<String>,
    /// The epoch of its step.
    pub epoch: u64,
    /// Its score, and in what. The checkpoint then holds the weights that earned it.
    pub score: Option<(Monitor, f64)>,
}
