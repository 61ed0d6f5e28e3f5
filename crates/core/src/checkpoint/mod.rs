//! Checkpoints, and weights files for and from PyTorch.
//!
//! The trainer writes and resumes checkpoints by itself. This module is for reading one by hand, for
//! starting from pretrained weights, and for exporting. `docs/checkpoints.md` describes the format.

pub(crate) mod listing;
mod local;
mod locations;
mod manifest;
mod names;
mod record;
mod remote;
mod save;
mod shard;
mod sharing;
mod snapshot;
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
#[doc(hidden)]
pub use locations::{checkpoint_exists, run_around};
pub(crate) use locations::{path_in_run, storage_around, storage_for_shards, storage_of};
use manifest::{Files, OpenFile};
pub(crate) use names::check_name;
#[doc(hidden)]
pub use names::check_weights_name;
pub use names::{BEST, LAST};
use names::{MANIFEST_FILE, MODEL_FILE, RECORD_FILE, TENSORS_FILE, TRAINING_FILE, shard_file};
pub(crate) use record::{Record, RunState, SavedSync, Settings, UnfinishedStep};
use remote::BucketStorage;
pub(crate) use remote::Claim;
pub(crate) use snapshot::{SavedWeights, Snapshot};
pub(crate) use storage::{RunStorage, Storage};
pub(crate) use writer::{Writer, Writers};

use crate::Progress;
use crate::bucket::Address;
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::state::TensorSource;
use crate::weights::Pieces;
pub use crate::weights::{Adapters, Export, Load, Loaded, export_for_pytorch};

const IS_A_RUN: &str =
    "it is a run folder; give its `checkpoints/last`, or make it the run_dir and resume `auto`";

/// A checkpoint that has passed its checksums. It keeps its files open, and reads a tensor when that is needed.
pub struct Checkpoint {
    pub(crate) path: PathBuf,
    pub(crate) record: Record,
    files: Files,
    /// Which of the two sets of weights that a scored checkpoint may have is read.
    weights_file: &'static str,
}

impl Checkpoint {
    /// Opens the checkpoint in the folder `path`, or says which file is wrong and why. With the feature
    /// `object-store`, `path` may be an address such as `s3://BUCKET/RUN/checkpoints/last`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        match Address::parse(path.as_ref())? {
            Some(address) => BucketStorage::open(&address),
            None => LocalStorage::open(path.as_ref()),
        }
    }

    fn read(storage: &dyn Storage, path: &Path) -> Result<Self> {
        let (listed, mut files) = manifest::open_listed(storage, path)?;
        files.values_mut().try_for_each(OpenFile::verify)?;
        let checkpoint = Self::from_files(path, files)?;
        let own = checkpoint.record.version.unwrap_or(1);
        if listed != own {
            let reason =
                format!("it says version {listed}, and {RECORD_FILE} has version {own}; one was altered");
            return Err(Error::checkpoint(&path.join(MANIFEST_FILE), reason));
        }
        checkpoint.require_all_shards()?;
        Ok(checkpoint)
    }

    fn from_files(path: &Path, mut files: Files) -> Result<Self> {
        let record = serde_json::from_slice(&files.get_mut(RECORD_FILE).expect("it is required").read()?);
        let record = record.map_err(|cause| Error::checkpoint(&path.join(RECORD_FILE), cause))?;
        Ok(Self { path: path.to_owned(), record, files, weights_file: MODEL_FILE })
    }

    /// The manifest has no checksum of its own, so a shard may have been struck from it.
    fn require_all_shards(&self) -> Result<()> {
        let files = [
            (MODEL_FILE, true),
            (TRAINING_FILE, self.files.contains_key(TRAINING_FILE)),
            (TENSORS_FILE, self.is_resumable()),
        ];
        let of_ranks = |file| (0..self.record.ranks.unwrap_or(0)).map(move |rank| shard_file(file, rank));
        let mut names =
            files.into_iter().filter(|(_, is_needed)| *is_needed).flat_map(|(file, _)| of_ranks(file));
        names.find(|name| !self.files.contains_key(name)).map_or(Ok(()), |name| Err(self.unlisted(&name)))
    }

    fn unlisted(&self, name: &str) -> Error {
        Error::checkpoint(&self.path.join(name), "the manifest does not list it; one was altered")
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
        let tensors = self.take_weights()?;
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

    pub(crate) fn choose_weights(&mut self, is_for_training: bool) {
        if is_for_training && self.files.contains_key(TRAINING_FILE) {
            self.weights_file = TRAINING_FILE;
        }
    }

    pub(crate) fn take_weights(&mut self) -> Result<Vec<burn_pack::Tensor>> {
        Ok(self.take_weight_pieces()?.values().map(Pieces::whole).collect())
    }

    pub(crate) fn take_weight_pieces(&mut self) -> Result<BTreeMap<String, Pieces>> {
        let shape = |(name, pieces): (String, Pieces)| match self.record.sharded.get(&name) {
            Some(shape) => pieces.reshaped(shape).map(|pieces| (name, pieces)),
            None => Ok((name, pieces)),
        };
        let shaped = take_joined(&mut self.files, &self.path, self.weights_file)?.into_iter().map(shape);
        shaped.collect::<anyhow::Result<_>>().map_err(|cause| Error::checkpoint(&self.path, cause))
    }

    pub(crate) fn take_tensor_source(&mut self) -> Result<TensorSource> {
        let tensors = take_joined(&mut self.files, &self.path, TENSORS_FILE)?;
        Ok(TensorSource::new(tensors, std::mem::take(&mut self.record.scalars)))
    }
}

/// The tensors of `file`, and those of its shards, joined in rank order.
fn take_joined(files: &mut Files, dir: &Path, file: &str) -> Result<BTreeMap<String, Pieces>> {
    let (whole, mut pieces) = (files.remove(file).map(OpenFile::into_tensors).transpose()?, Vec::new());
    for shard in (0..).map_while(|rank| files.remove(&shard_file(file, rank))) {
        pieces.extend(shard.into_tensors()?);
    }
    let mut all = Pieces::join(pieces).map_err(|cause| Error::checkpoint(dir, cause))?;
    all.extend(Pieces::of_whole(whole.unwrap_or_default()));
    Ok(all)
}
