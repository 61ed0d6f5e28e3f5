//! Exports weights in PyTorch's names and layouts.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::{self, Sender};

use burn::module::Module;
use burn::store::{BurnToPyTorchAdapter, ModuleAdapter, ModuleContext, ModuleSnapshot, burn_pack};
use serde::{Deserialize, Serialize};

use super::encode;
use crate::error::Result;
use crate::internal::WholeFile;

/// burn's name for the one layer whose weight PyTorch keeps transposed.
const LINEAR: &str = "Struct:Linear";

/// Writes `model` as a safetensors file that PyTorch's `load_state_dict` takes: linear weights are
/// transposed, and a norm layer's `gamma` and `beta` become `weight` and `bias`.
pub fn export_for_pytorch<M: Module>(model: &M, path: impl AsRef<Path>) -> Result<()> {
    let model = model.valid();
    Translation::of(&model).export(model.collect(None, None, false), path.as_ref())
}

/// The tensors that PyTorch keeps differently. Only a model knows its layers, so a checkpoint saves this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Translation(BTreeMap<String, InPyTorch>);

#[derive(Clone, Serialize, Deserialize)]
struct InPyTorch {
    name: String,
    is_transposed: bool,
}

impl Translation {
    pub(crate) fn of(model: &impl Module) -> Self {
        let (sender, theirs) = mpsc::channel();
        model.collect(None, Some(Box::new(Witness(sender))), true);
        let ours = model.collect(None, None, false).into_iter().map(|tensor| tensor.name);
        let differs = |(ours, theirs): &(String, InPyTorch)| theirs.is_transposed || *ours != theirs.name;
        Self(ours.zip(theirs.try_iter()).filter(differs).collect())
    }

    pub(super) fn export(&self, tensors: Vec<burn_pack::Tensor>, path: &Path) -> Result<()> {
        let mut file = WholeFile::create(path)?;
        file.write_with(|out| encode(tensors.into_iter().map(|tensor| self.apply(tensor)).collect(), out))?;
        file.commit()
    }

    fn apply(&self, mut tensor: burn_pack::Tensor) -> burn_pack::Tensor {
        let Some(InPyTorch { name, is_transposed }) = self.0.get(&tensor.name) else { return tensor };
        if *is_transposed {
            tensor = BurnToPyTorchAdapter.adapt(tensor, ModuleContext::new(&[LINEAR.to_owned()]));
        }
        tensor.name.clone_from(name);
        tensor
    }
}

/// Reports what burn's adapter does to each tensor.
#[derive(Clone)]
struct Witness(Sender<InPyTorch>);

impl ModuleAdapter for Witness {
    fn adapt(&self, tensor: burn_pack::Tensor, context: ModuleContext<'_>) -> burn_pack::Tensor {
        let is_weight = tensor.name.rsplit('.').next() == Some("weight");
        let is_transposed = is_weight && context.module_type() == Some(LINEAR);
        let tensor = BurnToPyTorchAdapter.adapt(tensor, context);
        _ = self.0.send(InPyTorch { name: tensor.name.clone(), is_transposed });
        tensor
    }

    fn clone_box(&self) -> Box<dyn ModuleAdapter> {
        Box::new(self.clone())
    }
}
