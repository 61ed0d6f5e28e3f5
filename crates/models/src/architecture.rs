//! What it takes to load a module from Hugging Face's files, and to write it back.

use anyhow::Result;
use burn::prelude::*;
use fulmen_core::checkpoint::{Export, Load};

use crate::ModelConfig;

/// A module that [`Pretrained`](crate::Pretrained) can load and export.
pub trait Architecture: Module + Sync + 'static {
    /// The modules of a task's head, the output layer last. A file may lack them, and LoRA trains them whole.
    const HEAD: &[&str] = &[];

    /// Builds it with lazy random weights, or refuses a setting that it does not implement.
    fn from_config(config: &ModelConfig, device: &Device) -> Result<Self>;

    /// How its paths map to the names in a file with this `config`.
    fn naming(config: &ModelConfig) -> Naming;

    /// The field names of the linear layers in its blocks, which LoRA may adapt and QLoRA quantizes.
    fn linear_layers(&self) -> &'static [&'static str] {
        &[]
    }

    /// Those that LoRA adapts by default.
    fn lora_targets(&self) -> &'static [&'static str] {
        &[]
    }
}

/// How a module's paths map to the names in Hugging Face's files. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Naming {
    /// transformers' class for an export, such as `GPT2LMHeadModel`.
    pub class: Option<&'static str>,
    /// PEFT's `task_type`.
    pub task: Option<&'static str>,
    /// What the names begin with, such as `transformer`. A file of the bare model lacks it.
    pub prefix: &'static str,
    /// The file's modules that are not under the prefix.
    pub outside_prefix: &'static [&'static str],
    /// Each module's path, and its name after the prefix. A `*` is a layer's number.
    pub renames: Vec<(String, String)>,
    /// A module that the file may also have, and the one that it is tied to.
    pub tied: Option<(&'static str, &'static str)>,
    /// Patterns of the file's tensors that have no use, such as saved masks or another task's head.
    pub unused: &'static [&'static str],
    /// The pattern of the linear layers that the file keeps as `[inputs, outputs]`, as burn does.
    pub untransposed: Option<&'static str>,
}

impl Naming {
    pub(crate) fn importing(&self, mut load: Load) -> Load {
        load = self.unused.iter().fold(load.pytorch(), |load, pattern| load.skip(pattern));
        load = self
            .renames
            .iter()
            .fold(load.rename(self.prefix, ""), |load, (ours, theirs)| load.rename(theirs, ours));
        load = self.tied.iter().fold(load, |load, (alias, module)| load.rename(alias, module));
        self.untransposed.iter().fold(load, |load, pattern| load.transposed(pattern, false))
    }

    pub(crate) fn exporting(&self, mut export: Export) -> Export {
        export = self
            .renames
            .iter()
            .fold(export.with_batch_counters(), |export, (ours, theirs)| export.rename(ours, theirs));
        let take_out =
            |export: Export, module: &&str| export.rename(&format!("{}.{module}", self.prefix), module);
        export = self.outside_prefix.iter().fold(export.rename("", self.prefix), take_out);
        self.untransposed.iter().fold(export, |export, pattern| export.transposed(pattern, false))
    }

    /// The file's name for the top-level module `ours`, less the prefix.
    pub(crate) fn in_file<'a>(&'a self, ours: &'a str) -> &'a str {
        self.renames.iter().find(|(path, _)| path == ours).map_or(ours, |(_, theirs)| theirs)
    }
}

pub(crate) fn is_in_head<M: Architecture>(path: &str) -> bool {
    path.split('.').next().is_some_and(|module| M::HEAD.contains(&module))
}

/// Renames for the modules of numbered layers, which the model keeps under `ours` and the file under `theirs`.
pub(crate) fn in_layers(ours: &str, theirs: &str, modules: &[(&str, &str)]) -> Vec<(String, String)> {
    modules.iter().map(|(field, name)| (format!("{ours}.*.{field}"), format!("{theirs}.*.{name}"))).collect()
}
