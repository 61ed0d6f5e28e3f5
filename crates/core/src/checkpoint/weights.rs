//! A checkpoint as a source of weights for [`Load`] and [`Export`].

use burn::module::Module;

use super::names::{MANIFEST_FILE, RECORD_FILE};
use super::{Checkpoint, checkpoint_exists};
use crate::bucket::local_copy;
use crate::error::{Error, Result};
use crate::fs::is_address;
use crate::weights::{Export, Fingerprints, Load, Loaded, files};

impl Load {
    /// Reads the weights and puts them into `model`.
    pub fn into_model<M: Module>(self, model: M) -> Result<Loaded<M>> {
        let is_stored_checkpoint = is_address(&self.path) && checkpoint_exists(&self.path)?;
        let path = &if is_stored_checkpoint { self.path.clone() } else { local_copy(&self.path)? };
        // A checkpoint has a `model.safetensors` too, but must be read through its checksums.
        let is_checkpoint =
            is_stored_checkpoint || [MANIFEST_FILE, RECORD_FILE].iter().any(|file| path.join(file).exists());
        let file = if path.is_dir() { files::in_folder(path) } else { Some(path.clone()) };
        if let Some(file) = file.filter(|_| !is_checkpoint) {
            return self.apply_to_base(files::open(&file)?, Fingerprints::new(), model);
        }
        let mut checkpoint = Checkpoint::open(path)?;
        self.apply_to_base(checkpoint.take_weights()?, checkpoint.record.omitted, model)
    }
}

impl Export {
    /// The weights in `checkpoint`, with no need of a model.
    pub fn from_checkpoint(mut checkpoint: Checkpoint) -> Result<Self> {
        let tensors = checkpoint.take_weights()?;
        let Checkpoint { path, record, .. } = checkpoint;
        let export = match record.omitted.keys().next() {
            Some(name) => Err(format!("frozen weights, such as `{name}`")),
            None => Self::from_saved(tensors, record.pytorch),
        };
        export.map_err(|missing| {
            let fix = "load it into its model with `Checkpoint::load_into`, and export that";
            Error::checkpoint(&path, format!("it does not hold {missing}; {fix}"))
        })
    }
}
