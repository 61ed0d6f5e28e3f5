//! Separates saved state into JSON values and named tensors, and joins the two again.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::optim::StateSink;
use burn::store::bridge;
use burn::store::burn_pack::{self, Scalar};
use serde::{Deserialize, Serialize};

use super::State;

/// A [`State`] without its tensors.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedState {
    version: u32,
    value: serde_json::Value,
}

type Flatten = Arc<dyn Fn(&mut StateSink) + Send + Sync>;

/// Handles to the tensors of a snapshot. Tensors are immutable, so holding one is a copy for free.
#[derive(Clone, Default)]
pub(crate) struct TensorSink {
    tensors: Vec<burn_pack::Tensor>,
    optimizer_states: Vec<Flatten>,
}

impl TensorSink {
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
    pub(crate) fn unpack(mut self) -> (Vec<burn_pack::Tensor>, BTreeMap<String, Scalar>) {
        let mut sink = StateSink::default();
        self.optimizer_states.into_iter().for_each(|flatten| flatten(&mut sink));
        self.tensors.extend(sink.tensors.into_iter().map(|(name, data)| bridge::from_data(data, name, None)));
        (self.tensors, sink.scalars.into_iter().collect())
    }
}

/// A [`TensorSink`] read back.
pub(crate) struct TensorSource {
    tensors: BTreeMap<String, burn_pack::Tensor>,
    scalars: BTreeMap<String, Scalar>,
}

impl TensorSource {
    pub(crate) fn new(tensors: Vec<burn_pack::Tensor>, scalars: BTreeMap<String, Scalar>) -> Self {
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
