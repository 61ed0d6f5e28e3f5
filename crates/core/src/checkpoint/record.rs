//! What a checkpoint holds besides the weights: `state.json`, and the tensors that it refers to.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::optim::StateSink;
use burn::store::bridge;
use burn::store::burn_pack::{self, Scalar};
use serde::{Deserialize, Serialize};

use super::{Fingerprints, Label, Translation};
use crate::data::DataSize;
use crate::metrics::{Metrics, Parts};
use crate::optim::SavedPhase;
use crate::overrides::Overrides;
use crate::requests::StopRequest;
use crate::run::{Settings, Unfinished};
use crate::{Progress, State, codec};

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    /// The format's version, unless it is 1. The manifest has it too, but no checksum of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) version: Option<u64>,
    /// Counts the saves of a run folder. Steps cannot order them: a run may resume from an old one.
    pub(crate) sequence: u64,
    /// The names that this save is published under, and the ones that it removes afterwards.
    pub(crate) names: Vec<String>,
    pub(crate) supersedes: Vec<String>,
    /// Whether a resumed run equals an unbroken one: not for weights alone, or after an error.
    pub(crate) is_exact: bool,
    pub(crate) progress: Progress,
    pub(crate) run: Option<RunState>,
    /// The numbers in the optimizers' state, such as Adam's step count.
    #[serde(with = "codec::exact")]
    pub(crate) scalars: BTreeMap<String, Scalar>,
    pub(crate) pytorch: Translation,
    /// The frozen weights that are not saved.
    #[serde(default, skip_serializing_if = "Fingerprints::is_empty")]
    pub(crate) omitted: Fingerprints,
    /// By name.
    #[serde(default, with = "codec::exact", skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) labels: BTreeMap<String, Label>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunState {
    pub(crate) seed: u64,
    pub(crate) training_data: DataSize,
    pub(crate) frozen: Vec<String>,
    pub(crate) phases: Vec<SavedPhase>,
    pub(crate) callbacks: BTreeMap<String, SavedState>,
    #[serde(with = "codec::exact")]
    pub(crate) metrics: Metrics,
    #[serde(with = "codec::exact")]
    pub(crate) epoch_sums: Parts,
    /// The first of `stop_requests`, without its owner.
    pub(crate) stop_request: Option<String>,
    pub(crate) epoch_has_started: bool,
    pub(crate) has_validated: bool,

    // The first release saved none of the following.
    pub(crate) validated_at: Option<u64>,
    pub(crate) planned_steps: Option<u64>,
    pub(crate) settings: Option<Settings>,
    #[serde(default, skip_serializing_if = "Fingerprints::is_empty")]
    pub(crate) constants: Fingerprints,
    /// The keys of all callbacks, with or without state.
    pub(crate) listeners: Option<Vec<String>>,
    pub(crate) overrides: Option<Overrides>,
    pub(crate) stop_requests: Option<Vec<StopRequest>>,
    #[serde(default, with = "codec::exact", skip_serializing_if = "Option::is_none")]
    pub(crate) unfinished: Option<Unfinished>,
}

/// A [`State`] without its tensors.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedState {
    version: u32,
    value: serde_json::Value,
}

type Flatten = Arc<dyn Fn(&mut StateSink) + Send + Sync>;

/// Handles to the tensors of a snapshot. Tensors are immutable, so holding one is a copy for free.
#[derive(Clone, Default)]
pub(crate) struct Stash {
    tensors: Vec<burn_pack::Tensor>,
    optimizer_states: Vec<Flatten>,
}

impl Stash {
    pub(crate) fn keep(&mut self, prefix: &str, state: State) -> SavedState {
        for (name, mut tensor) in state.tensors {
            tensor.name = format!("{prefix}.{name}");
            self.tensors.push(tensor);
        }
        SavedState { version: state.version, value: state.value }
    }

    /// burn reads an optimizer's state from the device as it flattens it, so that waits for the writer.
    pub(crate) fn defer(&mut self, flatten: impl Fn(&mut StateSink) + Send + Sync + 'static) {
        self.optimizer_states.push(Arc::new(flatten));
    }

    pub(crate) fn take_optimizer_states(&mut self) -> Self {
        Self { tensors: Vec::new(), optimizer_states: std::mem::take(&mut self.optimizer_states) }
    }

    /// Each state's handles are dropped as it is read, so the snapshot never exists twice.
    pub(super) fn unpack(mut self) -> (Vec<burn_pack::Tensor>, BTreeMap<String, Scalar>) {
        let mut sink = StateSink::default();
        self.optimizer_states.into_iter().for_each(|flatten| flatten(&mut sink));
        self.tensors.extend(sink.tensors.into_iter().map(|(name, data)| bridge::from_data(data, name, None)));
        (self.tensors, sink.scalars.into_iter().collect())
    }
}

/// A [`Stash`] read back.
pub(crate) struct Archive {
    tensors: BTreeMap<String, burn_pack::Tensor>,
    scalars: BTreeMap<String, Scalar>,
}

impl Archive {
    pub(super) fn new(tensors: Vec<burn_pack::Tensor>, scalars: BTreeMap<String, Scalar>) -> Self {
        Self { tensors: tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect(), scalars }
    }

    /// The same numbers with a shard's tensors.
    pub(crate) fn with_tensors(&self, tensors: Vec<burn_pack::Tensor>) -> Self {
        Self::new(tensors, self.scalars.clone())
    }

    pub(crate) fn tensors_under(&self, prefix: &str) -> impl Iterator<Item = (&String, &burn_pack::Tensor)> {
        self.tensors.range(under(prefix))
    }

    pub(crate) fn scalars_under(&self, prefix: &str) -> BTreeMap<String, Scalar> {
        self.scalars.range(under(prefix)).map(|(name, &value)| (name.clone(), value)).collect()
    }

    pub(crate) fn state(&self, prefix: &str, saved: &SavedState) -> State {
        let tensors = self
            .tensors_under(prefix)
            .map(|(name, tensor)| (name[prefix.len() + 1..].to_owned(), tensor.clone()));
        State { version: saved.version, value: saved.value.clone(), tensors: tensors.collect() }
    }
}

/// The names that start with `prefix` and a dot; `/` is the character after the dot.
fn under(prefix: &str) -> std::ops::Range<String> {
    format!("{prefix}.")..format!("{prefix}/")
}
