//! Separates saved state into JSON values and named tensors, and joins the two again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use burn::optim::StateSink;
use burn::store::bridge;
use burn::store::burn_pack::{self, Scalar};
use serde::{Deserialize, Serialize};

use super::State;
use crate::weights::Pieces;

/// A [`State`] without its tensors.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SavedState {
    version: u32,
    value: serde_json::Value,
}

type Flatten = Arc<dyn Fn(&mut StateSink) + Send + Sync>;

/// Handles to the tensors of a snapshot. Tensors are immutable, so a handle is as good as a copy.
#[derive(Clone, Default)]
pub(crate) struct TensorSink {
    tensors: Vec<burn_pack::Tensor>,
    optimizer_states: Vec<Flatten>,
    /// More tensors for this rank's shard.
    own_tensors: Vec<burn_pack::Tensor>,
    /// Put before the name of each number in the optimizer states.
    scalar_prefix: String,
}

impl TensorSink {
    pub(crate) fn keep(&mut self, prefix: &str, state: State) -> SavedState {
        for (name, mut tensor) in state.tensors {
            tensor.name = format!("{prefix}.{name}");
            if state.shards.contains(&name) { &mut self.own_tensors } else { &mut self.tensors }.push(tensor);
        }
        SavedState { version: state.version, value: state.value }
    }

    /// burn reads an optimizer's state from the device as it flattens it, so the writer thread does that later.
    pub(crate) fn defer(&mut self, flatten: impl Fn(&mut StateSink) + Send + Sync + 'static) {
        self.optimizer_states.push(Arc::new(flatten));
    }

    /// Adds `state` to this rank's shard. The shards' numbers all go into one record, so this rank's get `prefix`.
    pub(crate) fn keep_in_shard(&mut self, prefix: &str, state: State) {
        let mut own = Self::default();
        own.keep(prefix, state);
        (self.own_tensors, self.scalar_prefix) = (own.tensors, prefix.to_owned());
    }

    /// Splits off what this rank writes itself, in a run where every rank writes.
    pub(crate) fn take_shard(&mut self) -> Self {
        let Self { tensors, own_tensors, optimizer_states, scalar_prefix } = std::mem::take(self);
        self.tensors = tensors;
        Self { tensors: own_tensors, own_tensors: Vec::new(), optimizer_states, scalar_prefix }
    }

    /// Each state's handles are dropped as it is read, so the snapshot never exists twice.
    pub(crate) fn unpack(mut self) -> (Vec<burn_pack::Tensor>, BTreeMap<String, Scalar>) {
        let mut sink = StateSink::default();
        self.optimizer_states.into_iter().for_each(|flatten| flatten(&mut sink));
        self.tensors.extend(sink.tensors.into_iter().map(|(name, data)| bridge::from_data(data, name, None)));
        let scalars =
            sink.scalars.into_iter().map(|(name, value)| (format!("{}{name}", self.scalar_prefix), value));
        (self.tensors, scalars.collect())
    }

    /// The same with never more than one parameter's state read at a time, for which each is read several times.
    pub(crate) fn unpack_lazily(mut self) -> (Vec<burn_pack::Tensor>, BTreeMap<String, Scalar>) {
        let mut scalars = BTreeMap::new();
        for flatten in self.optimizer_states {
            let read = Arc::new(move || {
                let mut sink = StateSink::default();
                flatten(&mut sink);
                sink
            });
            let sink = read();
            scalars.extend(sink.scalars);
            for (index, (name, data)) in sink.tensors.into_iter().enumerate() {
                let read = read.clone();
                let again = move || Ok(read().tensors.swap_remove(index).1);
                self.tensors.push(bridge::deferred(name, data.dtype(), data.shape().clone(), None, again));
            }
        }
        (self.tensors, scalars)
    }
}

/// A [`TensorSink`] read back.
pub(crate) struct TensorSource {
    tensors: BTreeMap<String, Pieces>,
    scalars: BTreeMap<String, Scalar>,
}

impl TensorSource {
    pub(crate) fn new(tensors: BTreeMap<String, Pieces>, scalars: BTreeMap<String, Scalar>) -> Self {
        Self { tensors, scalars }
    }

    /// A shard's tensors, with the numbers that were saved under `scalar_prefix`.
    pub(crate) fn of_shard(&self, tensors: Vec<burn_pack::Tensor>, scalar_prefix: &str) -> Self {
        let own =
            |(name, value): (&String, &Scalar)| Some((name.strip_prefix(scalar_prefix)?.to_owned(), *value));
        Self::new(Pieces::of_whole(tensors), self.scalars.iter().filter_map(own).collect())
    }

    pub(crate) fn tensors_under(&self, prefix: &str) -> impl Iterator<Item = (&String, &Pieces)> {
        self.tensors.range(under(prefix))
    }

    pub(crate) fn scalars_under(&self, prefix: &str) -> BTreeMap<String, Scalar> {
        self.scalars.range(under(prefix)).map(|(name, &value)| (name.clone(), value)).collect()
    }

    pub(crate) fn state(&self, prefix: &str, saved: &SavedState) -> State {
        let tensors = self
            .tensors_under(prefix)
            .map(|(name, tensor)| (name[prefix.len() + 1..].to_owned(), tensor.whole()));
        State {
            version: saved.version,
            value: saved.value.clone(),
            tensors: tensors.collect(),
            shards: BTreeSet::new(),
        }
    }
}

/// The names that start with `prefix` and a dot; `/` is the character after the dot.
fn under(prefix: &str) -> std::ops::Range<String> {
    format!("{prefix}.")..format!("{prefix}/")
}
