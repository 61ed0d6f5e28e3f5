//! Weights alone: from files into a model, and from a model or a checkpoint into files for PyTorch.

mod assign;
mod convert;
mod export;
pub(crate) mod files;
mod fingerprint;
mod gathered;
mod load;
mod pieces;
mod pytorch;
mod rules;
pub(crate) mod safetensors;
mod slots;

pub use export::{Adapters, Export, export_for_pytorch};
pub(crate) use fingerprint::{Fingerprints, fingerprint, require_same_base};
pub use gathered::gathered_values;
pub use load::{Load, Loaded};
pub(crate) use pieces::Pieces;
pub(crate) use pytorch::{LORA_FACTORS, Translation};
pub(crate) use slots::{has_cloned_statistics, has_mappers};
