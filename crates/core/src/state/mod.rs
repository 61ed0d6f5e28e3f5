//! The saved state of a callback, a task or a schedule.

mod saved;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use burn::store::{bridge, burn_pack};
use burn::tensor::{Device, Tensor};
pub(crate) use saved::{SavedState, TensorSink, TensorSource};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Tensors, codec};

/// What one part of a run keeps in a checkpoint: a version, any serde value, and named tensors.
///
/// ```
/// # use fulmen_core::State;
/// let state = State::new(1, &(f64::INFINITY, 3u32))?;
/// assert_eq!(state.read::<(f64, u32)>(1)?, (f64::INFINITY, 3));
/// assert!(state.read::<(f64, u32)>(2).is_err());
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
#[doc(alias = "state_dict")]
pub struct State {
    pub(crate) version: u32,
    pub(crate) value: serde_json::Value,
    pub(crate) tensors: BTreeMap<String, burn_pack::Tensor>,
    /// The names of those that are this rank's shards.
    shards: BTreeSet<String>,
}

impl State {
    /// Saves `value`, exactly, non-finite floats included. Raise `version` when its form changes.
    pub fn new(version: u32, value: &impl Serialize) -> Result<Self> {
        Ok(Self { version, value: codec::to_json(value)?, tensors: BTreeMap::new(), shards: BTreeSet::new() })
    }

    /// Adds a tensor. It is read from its device in the background, when the checkpoint is written.
    pub fn insert_tensor<const D: usize>(&mut self, name: &str, tensor: &Tensor<D>) {
        let tensor = bridge::from_tensor(&tensor.clone().without_autodiff(), name.to_owned(), None);
        self.tensors.insert(name.to_owned(), tensor);
        self.shards.remove(name);
    }

    /// Adds each of `tensors` under its parameter's path. If they are shards, every rank must add its own, and
    /// [`tensor`](Self::tensor) later gives them joined.
    pub fn insert_tensors(&mut self, tensors: &Tensors) {
        for (parameter, tensor) in tensors.iter() {
            self.insert_tensor(parameter.path(), tensor);
            self.shards.extend(tensors.is_shard(parameter).then(|| parameter.path().to_owned()));
        }
    }

    /// The version that this state was saved with; match on it to migrate.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The value, provided that it was saved with this `version`.
    pub fn read<T: DeserializeOwned>(&self, version: u32) -> Result<T> {
        ensure!(
            self.version == version,
            "the state has version {}, and this program reads {version}",
            self.version
        );
        codec::from_json(self.value.clone())
    }

    /// A saved tensor, placed on `device`.
    pub fn tensor<const D: usize>(&self, name: &str, device: &Device) -> Result<Tensor<D>> {
        let saved = self.tensors.get(name).with_context(|| format!("the state has no tensor `{name}`"))?;
        ensure!(
            saved.shape.len() == D,
            "the saved tensor `{name}` has {} dimensions, not {D}",
            saved.shape.len()
        );
        Ok(Tensor::from_data(bridge::to_data(saved)?, (device, saved.dtype)))
    }
}
