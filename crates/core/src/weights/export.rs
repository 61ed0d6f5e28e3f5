//! Writes weights in PyTorch's names and layouts.

use std::collections::BTreeMap;
use std::path::Path;

use burn::module::Module;
use burn::store::{bridge, burn_pack};
use burn::tensor::{FloatDType, TensorData};

use super::pytorch::{InPyTorch, LORA_FACTORS};
use super::rules::Rules;
use super::{Translation, convert, files, gathered, slots};
use crate::error::{Error, Result, refuse};

/// Writes `model` as a safetensors file that PyTorch's `load_state_dict` takes. [`Export`] has the settings.
pub fn export_for_pytorch<M: Module>(model: &M, path: impl AsRef<Path>) -> Result<()> {
    Export::from_model(model).to_file(path)
}

/// Writes weights for PyTorch, a tensor at a time.
///
/// Linear weights are transposed, norm layers get PyTorch's names, and attention and recurrent layers its
/// packed tensors. LoRA adapters are merged, and quantized weights become floats.
///
/// ```no_run
/// # use burn::prelude::*;
/// use fulmen_core::checkpoint::Export;
///
/// # fn export(model: &impl Module) -> anyhow::Result<()> {
/// // GPT-2 keeps its linear weights as burn does.
/// let export = Export::from_model(model).rename("blocks.*", "h.*").transposed("blocks", false);
/// export.to_file("model.safetensors")?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct Export {
    /// By burn-store's names.
    tensors: BTreeMap<String, burn_pack::Tensor>,
    translation: Translation,
    rules: Rules,
    dtype: Option<FloatDType>,
    is_packed: bool,
}

/// What [`Export::to_adapter_file`] wrote, as PEFT's `adapter_config.json` describes it.
#[derive(Debug)]
#[doc(hidden)]
pub struct Adapters {
    /// The rank and the alpha of each adapted module.
    pub modules: BTreeMap<String, (usize, f32)>,
}

impl Export {
    /// The weights of `model`.
    pub fn from_model<M: Module>(model: &M) -> Self {
        let mut model = model.valid();
        // Only burn can evaluate a reparameterization of the user's.
        if slots::of(&model).iter().any(|slot| slot.reparameterization().is_some_and(|name| name != "lora")) {
            model = model.materialize();
        }
        Self::new(gathered::collect(&model), Translation::of(model))
    }

    /// Saved tensors, with no model. It fails with a description of what only the model has.
    pub(crate) fn from_saved(
        tensors: Vec<burn_pack::Tensor>,
        translation: Translation,
    ) -> Result<Self, String> {
        let missing = |name: &str| match name.strip_suffix(LORA_FACTORS[0]) {
            Some(base) => {
                translation.get(base).details.lora_scale.is_none().then(|| format!("the scale of `{name}`"))
            }
            None => translation.get(name).details.reparameterization.map(|it| format!("the code of `{it}`")),
        };
        match tensors.iter().find_map(|tensor| missing(&tensor.name)) {
            Some(missing) => Err(missing),
            None => Ok(Self::new(tensors, translation)),
        }
    }

    fn new(tensors: Vec<burn_pack::Tensor>, translation: Translation) -> Self {
        let tensors = tensors.into_iter().map(|it| (it.name.clone(), convert::dequantized(it))).collect();
        Self { tensors, translation, rules: Rules::default(), dtype: None, is_packed: true }
    }

    /// Changes the names, which are PyTorch's by then, as [`Load::rename`](super::Load::rename) does.
    pub fn rename(mut self, from: &str, to: &str) -> Self {
        self.rules.renames.push((from.to_owned(), to.to_owned()));
        self
    }

    /// Leaves out the tensors that match `pattern`, before any renaming.
    pub fn skip(mut self, pattern: &str) -> Self {
        self.rules.skipped.push(pattern.to_owned());
        self
    }

    /// Says whether the file gets the matrices under `pattern` transposed against the model, which may be
    /// named as in either. The default is that just linear weights are.
    pub fn transposed(mut self, pattern: &str, is_transposed: bool) -> Self {
        self.rules.transposed.push((pattern.to_owned(), is_transposed));
        self
    }

    /// Writes every float tensor in `dtype`. By default each keeps its type, and a merged or quantized one is f32.
    pub fn dtype(self, dtype: FloatDType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Keeps the projections of attention and the gates of recurrent layers apart, under burn's names.
    pub fn unpacked(self) -> Self {
        Self { is_packed: false, ..self }
    }

    /// Adds PyTorch's `num_batches_tracked`, as 0, beside each `running_mean`. burn keeps no such count, and
    /// transformers reports one that is missing.
    pub fn with_batch_counters(mut self) -> Self {
        let layers = self.tensors.keys().map(|ours| self.translation.get(ours).name);
        let names = layers
            .filter_map(|name| Some(format!("{}num_batches_tracked", name.strip_suffix("running_mean")?)));
        for name in names.collect::<Vec<_>>() {
            let zero = TensorData::new(vec![0_i64], [0_usize; 0]);
            self.tensors.insert(name.clone(), bridge::from_data(zero, name, None));
        }
        self
    }

    /// Writes one safetensors file, whole or not at all.
    pub fn to_file(self, path: impl AsRef<Path>) -> Result<()> {
        files::write(self.into_tensors()?, path.as_ref())
    }

    /// Writes `model.safetensors` into `folder`, or above `max_shard_bytes` Hugging Face's shards and index.
    pub fn to_shards(self, folder: impl AsRef<Path>, max_shard_bytes: u64) -> Result<()> {
        files::write_shards(self.into_tensors()?, folder.as_ref(), max_shard_bytes)
    }

    /// Writes the LoRA adapters of linear layers as PEFT's `adapter_model.safetensors`, and with them the
    /// tensors under the patterns in `whole`, such as a new head's.
    #[doc(hidden)]
    pub fn to_adapter_file(mut self, path: impl AsRef<Path>, whole: &[&str]) -> Result<Adapters> {
        let (mut tensors, mut modules) = (Vec::new(), BTreeMap::new());
        let is_whole = |name: &str| whole.iter().any(|pattern| crate::pattern::matches(pattern, name));
        for ours in self.tensors.keys().filter(|name| !is_whole(name)).cloned().collect::<Vec<_>>() {
            let InPyTorch { name, is_transposed, details } = self.translation.get(&ours);
            let Some(scale) = details.lora_scale.filter(|_| !self.rules.skips(&name)) else { continue };
            if !(is_transposed || details.is_column_major) || (self.is_packed && details.packed.is_some()) {
                refuse!(
                    "`{ours}` has an adapter, and is no linear layer of its own in PyTorch; export it merged"
                );
            }
            let name = self.rules.renamed(&name);
            let module = name.strip_suffix(".weight").unwrap_or(&name);
            let factors = self.take_factors(&ours)?;
            let rank = factors[1].shape[0];
            for (factor, letter) in factors.into_iter().zip(["A", "B"]) {
                let factor = self.typed(convert::transposed_if(true, factor));
                tensors.push(named(format!("{module}.lora_{letter}.weight"), factor));
            }
            modules.insert(module.to_owned(), (rank, scale * rank as f32));
        }
        if modules.is_empty() {
            refuse!("the model has no LoRA adapters; export it whole");
        }
        self.tensors.retain(|name, _| is_whole(name));
        self.rules
            .transposed
            .retain(|(pattern, _)| self.tensors.keys().any(|it| crate::pattern::matches(pattern, it)));
        tensors.extend(self.into_tensors()?);
        let wrapped =
            tensors.into_iter().map(|tensor| named(format!("base_model.model.{}", tensor.name), tensor));
        files::write(wrapped.collect(), path.as_ref())?;
        Ok(Adapters { modules })
    }

    fn take_factors(&mut self, base: &str) -> Result<[burn_pack::Tensor; 2]> {
        match LORA_FACTORS.map(|factor| self.tensors.remove(&format!("{base}{factor}"))) {
            [Some(a), Some(b)] if a.shape.len() == 2 && b.shape.len() == 2 => Ok([a, b]),
            _ => refuse!("the adapter of `{base}` lacks a factor"),
        }
    }

    fn typed(&self, tensor: burn_pack::Tensor) -> burn_pack::Tensor {
        self.dtype.into_iter().fold(tensor, |tensor, dtype| convert::cast(tensor, dtype.into()))
    }

    fn into_tensors(mut self) -> Result<Vec<burn_pack::Tensor>> {
        let mut parts: BTreeMap<String, BTreeMap<usize, burn_pack::Tensor>> = BTreeMap::new();
        let mut all_names = Vec::new();
        // A weight's name sorts before those of its factors.
        while let Some((ours, mut tensor)) = self.tensors.pop_first() {
            let InPyTorch { name, is_transposed, details } = self.translation.get(&ours);
            if let Some(scale) = details.lora_scale {
                let mut factors = self.take_factors(&ours)?;
                if details.is_column_major {
                    factors.reverse();
                    factors = factors.map(|factor| convert::transposed_if(true, factor));
                }
                tensor = convert::merged(tensor, factors, scale);
            }
            let packed = details.packed.filter(|_| self.is_packed);
            let (name, index) = packed.map_or((name, 0), |part| (part.name, part.index));
            let names = [ours, self.rules.renamed(&name), name.clone()];
            let by_rule = self.rules.is_transposed(&names.each_ref().map(String::as_str));
            let is_transposed = by_rule.map_or(is_transposed, |wanted| wanted != details.is_column_major);
            let tensor = self.typed(convert::transposed_if(is_transposed, tensor));
            if parts.entry(name).or_default().insert(index, tensor).is_some() {
                refuse!("two tensors would both be `{}` in PyTorch; rename a field of the model", names[2]);
            }
            all_names.extend(names);
        }
        let all_names: Vec<_> = all_names.iter().map(String::as_str).collect();
        self.rules.require_matches(&all_names).map_err(Error::Config)?;
        let join = |(name, (_, mut parts)): (String, (_, BTreeMap<_, _>))| match parts.len() {
            1 => named(name, parts.pop_first().expect("there is one").1),
            _ => convert::concatenated(name, parts.into_values().collect()),
        };
        Ok(self.rules.apply(parts, |_, _| false).map_err(Error::Config)?.into_iter().map(join).collect())
    }
}

fn named(name: String, mut tensor: burn_pack::Tensor) -> burn_pack::Tensor {
    tensor.name = name;
    tensor
}
