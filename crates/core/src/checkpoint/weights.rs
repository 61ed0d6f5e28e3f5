//! Loads weights alone into a model.

use std::fs;
use std::path::PathBuf;

use burn::module::Module;
use burn::store::{
    ApplyError, ApplyResult, ModuleAdapter, ModuleSnapshot, PyTorchToBurnAdapter, bridge, burn_pack,
};
use burn::tensor::DType;

use super::manifest::file_size;
use super::{Checkpoint, decode};
use crate::error::{Error, Result};
use crate::model::matches;

/// Loads weights from a checkpoint's folder or a safetensors file, usually in `configure_model`.
///
/// ```no_run
/// # use burn::prelude::*;
/// use fulmen_core::checkpoint::Load;
///
/// fn pretrained<M: Module>(model: M) -> anyhow::Result<M> {
///     let load = Load::from_path("resnet18.safetensors").pytorch().rename("downsample.0", "shortcut");
///     Ok(load.skip("fc").partial().into_model(model)?.model)
/// }
/// ```
#[must_use]
pub struct Load {
    path: PathBuf,
    is_pytorch: bool,
    is_partial: bool,
    renames: Vec<(String, String)>,
    skipped: Vec<String>,
}

/// A model after [`Load`], and what did not line up.
#[non_exhaustive]
pub struct Loaded<M> {
    /// The model, with the loaded weights.
    pub model: M,
    /// The model's tensors that kept their values.
    pub missing: Vec<String>,
    /// The file's tensors that the model has no place for.
    pub unused: Vec<String>,
}

impl Load {
    /// Loads strictly: the model and the file must have the same tensors, in the same shapes.
    pub fn from_path(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            is_pytorch: false,
            is_partial: false,
            renames: Vec::new(),
            skipped: Vec::new(),
        }
    }

    /// The file has PyTorch's layouts and names, as Hugging Face's do. 16-bit floats are widened to f32.
    pub fn pytorch(self) -> Self {
        Self { is_pytorch: true, ..self }
    }

    /// Allows missing and unused tensors, as long as one is loaded. A wrong shape is still an error.
    pub fn partial(self) -> Self {
        Self { is_partial: true, ..self }
    }

    /// Replaces the whole path components `from` by `to` in the file's names. An empty `from` puts `to`
    /// in front of every name, and an empty `to` drops the components. Renames apply in order.
    pub fn rename(mut self, from: &str, to: &str) -> Self {
        self.renames.push((from.to_owned(), to.to_owned()));
        self
    }

    /// Leaves out the file's tensors that match `pattern`, before any renaming.
    pub fn skip(mut self, pattern: &str) -> Self {
        self.skipped.push(pattern.to_owned());
        self
    }

    /// Reads the weights and puts them into `model`.
    pub fn into_model<M: Module>(self, model: M) -> Result<Loaded<M>> {
        self.apply(self.read()?, model)
    }

    fn read(&self) -> Result<Vec<burn_pack::Tensor>> {
        if self.path.is_dir() {
            return Checkpoint::open(&self.path)?.into_weights();
        }
        file_size(&self.path).map_err(|reason| Error::checkpoint(&self.path, reason))?;
        let bytes = fs::read(&self.path).map_err(Error::io("read", &self.path))?;
        if bytes.starts_with(b"PK\x03\x04") {
            return Err(Error::checkpoint(
                &self.path,
                "it is a `torch.save` archive; save it with `safetensors.torch.save_file`",
            ));
        }
        decode(bytes).map_err(|cause| Error::checkpoint(&self.path, cause))
    }

    pub(super) fn apply<M: Module>(
        &self,
        tensors: Vec<burn_pack::Tensor>,
        mut model: M,
    ) -> Result<Loaded<M>> {
        let adapter = self.is_pytorch.then(|| Box::new(PyTorchToBurnAdapter) as Box<dyn ModuleAdapter>);
        let tensors = tensors.into_iter().filter_map(|tensor| self.translate(tensor)).collect();
        let outcome = model.apply(tensors, None, adapter, self.is_pytorch);
        require_fit(&outcome, !self.is_partial).map_err(|reason| Error::checkpoint(&self.path, reason))?;
        Ok(Loaded {
            model,
            missing: outcome.missing.into_iter().map(|(path, _)| path).collect(),
            unused: outcome.unused,
        })
    }

    fn translate(&self, mut tensor: burn_pack::Tensor) -> Option<burn_pack::Tensor> {
        let is_counter = self.is_pytorch && tensor.name.ends_with("num_batches_tracked");
        if is_counter || self.skipped.iter().any(|pattern| matches(pattern, &tensor.name)) {
            return None;
        }
        tensor.name = self.renames.iter().fold(tensor.name, |name, (from, to)| renamed(&name, from, to));
        if self.is_pytorch && matches!(tensor.dtype, DType::F16 | DType::BF16) {
            let (name, shape) = (tensor.name.clone(), tensor.shape.clone());
            tensor = bridge::map_data(tensor, name, DType::F32, shape, |data| data.convert::<f32>());
        }
        Some(tensor)
    }
}

fn renamed(name: &str, from: &str, to: &str) -> String {
    let dotted = match from {
        "" => format!("{to}.{name}"),
        _ => format!(".{name}.").replace(&format!(".{from}."), &format!(".{to}.")),
    };
    dotted.split('.').filter(|part| !part.is_empty()).collect::<Vec<_>>().join(".")
}

/// Says what keeps loaded tensors from fitting their model, if anything does.
pub(crate) fn require_fit(outcome: &ApplyResult, is_strict: bool) -> Result<(), String> {
    let (missing, unused) = (outcome.missing.first().map(|(path, _)| path), outcome.unused.first());
    Err(match (outcome.errors.first(), missing, unused) {
        (Some(ApplyError::ShapeMismatch { path, expected, found }), ..) => {
            format!(
                "`{path}` has shape {:?} in the file and {:?} in the model",
                found.to_vec(),
                expected.to_vec()
            )
        }
        (Some(other), ..) => other.to_string(),
        _ if !is_strict && !outcome.applied.is_empty() => return Ok(()),
        (_, Some(missing), Some(unused)) => {
            format!(
                "it is for another model: it lacks `{missing}`, and the model has no place for its `{unused}`"
            )
        }
        (_, Some(missing), None) => format!("it is for another model: it lacks `{missing}`"),
        (_, None, Some(unused)) => {
            format!("it is for another model: this one has no place for its `{unused}`")
        }
        (_, None, None) => return Ok(()),
    })
}
