//! Checkpoints, and weights files for and from PyTorch.
//!
//! The trainer writes and resumes checkpoints by itself. This module is for reading one by hand, for
//! starting from pretrained weights, and for exporting. `docs/checkpoints.md` describes the format.

pub(crate) mod listing;
mod local;
mod manifest;
mod names;
mod record;
mod shard;
mod storage;
#[cfg(test)]
mod tests;
mod weights;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::module::Module;
use burn::store::burn_pack;
pub(crate) use local::{LocalStorage, Lock};
use manifest::{OpenFile, Verified};
pub(crate) use names::check_name;
#[doc(hidden)]
pub use names::check_weights_name;
pub use names::{BEST, LAST};
use names::{MANIFEST_FILE, MODEL_FILE, RECORD_FILE, TENSORS_FILE, TRAINING_FILE, shard_file};
pub(crate) use record::{Record, RunState, SavedSync, Settings, UnfinishedStep};
pub(crate) use storage::Storage;
pub(crate) use writer::{Snapshot, Writer, Writers};

use crate::Progress;
use crate::comm::Mesh;
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::state::TensorSource;
use crate::weights::safetensors::decode;
pub use crate::weights::{Adapters, Export, Load, Loaded, export_for_pytorch};

/// A checkpoint that has been read into memory and has passed its checksums.
pub struct Checkpoint {
    pub(crate) path: PathBuf,
    pub(crate) record: Record,
    files: BTreeMap<String, Vec<u8>>,
    /// Only the rank that opened the checkpoint has them.
    shards: BTreeMap<String, OpenFile>,
}

impl Checkpoint {
    /// Reads the checkpoint in the folder `path`, or says which file is wrong and why.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        LocalStorage::open(path.as_ref())
    }

    fn read(storage: &dyn Storage, path: &Path) -> Result<Self> {
        let verified = manifest::read_verified(storage, path)?;
        let (listed, checkpoint) = (verified.version, Self::from_files(path, verified)?);
        let own = checkpoint.record.version.unwrap_or(1);
        if listed != own {
            let reason =
                format!("it says version {listed}, and {RECORD_FILE} has version {own}; one was altered");
            return Err(Error::checkpoint(&path.join(MANIFEST_FILE), reason));
        }
        Ok(checkpoint)
    }

    fn from_files(path: &Path, Verified { files, shards, .. }: Verified) -> Result<Self> {
        let record = serde_json::from_slice(&files[RECORD_FILE]);
        let record = record.map_err(|cause| Error::checkpoint(&path.join(RECORD_FILE), cause))?;
        Ok(Self { path: path.to_owned(), record, files, shards })
    }

    /// Where training stood.
    pub fn progress(&self) -> &Progress {
        &self.record.progress
    }

    /// The latest value of everything that was logged, unless it holds only weights.
    pub fn metrics(&self) -> Option<&Metrics> {
        self.record.run.as_ref().map(|run| &run.metrics)
    }

    /// Whether it holds the whole run state, and not only weights.
    pub fn is_resumable(&self) -> bool {
        self.record.run.is_some()
    }

    /// Puts the saved weights into `model`, which must have exactly these parameters. If the checkpoint
    /// leaves out frozen weights, `model` must already have the same.
    pub fn load_into<M: Module>(mut self, model: M) -> Result<M> {
        let tensors = self.take_tensors(MODEL_FILE)?;
        Ok(Load::of_checkpoint(self.model_file()).apply_to_base(tensors, self.record.omitted, model)?.model)
    }

    /// The frozen weights that it leaves out, under `checkpoint_frozen_weights = false`.
    pub fn omitted_weights(&self) -> impl ExactSizeIterator<Item = &str> {
        self.record.omitted.keys().map(String::as_str)
    }

    /// The model's tensors that it holds, for a reader that has no model.
    pub fn into_weights(mut self) -> Result<Vec<burn_pack::Tensor>> {
        self.take_weights()
    }

    /// Writes what [`export_for_pytorch`] would for the saved model, without needing one.
    pub fn export_for_pytorch(self, path: impl AsRef<Path>) -> Result<()> {
        Export::from_checkpoint(self)?.to_file(path)
    }

    pub(crate) fn model_file(&self) -> PathBuf {
        self.path.join(MODEL_FILE)
    }

    /// Keeps one set of weights, of the two that a scored checkpoint may have.
    pub(crate) fn choose_weights(&mut self, is_for_training: bool) {
        if let Some(weights) = self.files.remove(TRAINING_FILE).filter(|_| is_for_training) {
            self.files.insert(MODEL_FILE.to_owned(), weights);
        }
    }

    pub(crate) fn take_weights(&mut self) -> Result<Vec<burn_pack::Tensor>> {
        self.take_tensors(MODEL_FILE)
    }

    pub(crate) fn take_tensor_source(&mut self) -> Result<TensorSource> {
        Ok(TensorSource::new(self.take_tensors(TENSORS_FILE)?, std::mem::take(&mut self.record.scalars)))
    }

    /// The optimizer state that `rank` of a sharded run saved, which rank 0 reads for all. A collective.
    pub(crate) fn shard(&mut self, rank: usize, mesh: &Mesh) -> Result<Vec<burn_pack::Tensor>> {
        let name = shard_file(rank);
        let (path, mut bytes) = (self.path.join(&name), Vec::new());
        if mesh.is_first() {
            let unlisted = || Error::checkpoint(&path, "the manifest does not list it; one was altered");
            bytes = self.shards.get_mut(&name).ok_or_else(unlisted)?.read()?;
        }
        mesh.broadcast_bytes(&mut bytes)?;
        decode(bytes).map_err(|cause| Error::checkpoint(&path, cause))
    }

    fn take_tensors(&mut self, file: &str) -> Result<Vec<burn_pack::Tensor>> {
        let tensors = self.files.remove(file).map_or(Ok(Vec::new()), decode);
        tensors.map_err(|cause| Error::checkpoint(&self.path.join(file), format!("{cause:#}")))
    }

    /// Sends rank 0's checkpoint to the other ranks, which need not see its file system.
    pub(crate) fn share(own: Option<Self>, mesh: &Mesh) -> Result<Option<Self>> {
        let listing =
            own.as_ref().map(|own| (own.path.clone(), own.files.keys().cloned().collect::<Vec<_>>()));
        let Some((path, names)) = mesh.broadcast(listing)? else { return Ok(None) };
        let mut all = own
            .map(|own| Verified { files: own.files, shards: own.shards, ..Default::default() })
            .unwrap_or_default();
        for name in names {
            mesh.broadcast_bytes(all.files.entry(name).or_default())?;
        }
        Self::from_files(&path, all).map(Some)
    }
}
