//! A run at one step. It holds handles and not copies, so taking it costs the loop next to nothing.

use burn::store::burn_pack;
use burn::tensor::DType;

use super::Record;
use super::names::{MODEL_FILE, TRAINING_FILE};

/// What a set of names is to hold, besides the state that all resumable snapshots of a save share.
pub(crate) struct Snapshot {
    pub(crate) record: Record,
    pub(crate) weights: SavedWeights,
    /// The weights to resume with, if they differ from `weights`.
    pub(crate) training_weights: Option<SavedWeights>,
}

#[derive(Clone, Default)]
pub(crate) struct SavedWeights {
    pub(crate) whole: Vec<burn_pack::Tensor>,
    /// This rank's, under `fsdp`.
    pub(crate) shards: Vec<burn_pack::Tensor>,
}

impl Snapshot {
    /// Each set of weights, with its file.
    pub(super) fn files(&mut self) -> impl Iterator<Item = (&'static str, &mut SavedWeights)> {
        [(MODEL_FILE, &mut self.weights)]
            .into_iter()
            .chain(self.training_weights.as_mut().map(|it| (TRAINING_FILE, it)))
    }

    /// The oldest format version that can hold it, so that earlier releases open as much as they can.
    pub(super) fn version(&self) -> u64 {
        let Self { record, weights, training_weights } = self;
        let fits_version_1 = !weights.whole.iter().any(|tensor| matches!(tensor.dtype, DType::QFloat(_)))
            && training_weights.is_none()
            && record.omitted.is_empty()
            && record.pytorch.fits_version_1()
            && record.run.as_ref().is_none_or(|run| {
                run.unfinished.is_none() && run.gradient_sync.is_none() && run.other_ranks.is_empty()
            });
        match record.ranks {
            Some(_) => 3,
            None if fits_version_1 => 1,
            None => 2,
        }
    }
}
