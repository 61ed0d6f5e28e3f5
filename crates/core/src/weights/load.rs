//! Finds a file's tensor for each of a model's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use burn::module::Module;
use burn::store::{ModuleSnapshot, burn_pack};
use burn::tensor::DType;
use fulmen_autodiff::internal::intercepts;

use super::assign::{Value, assign};
use super::pytorch::{InPyTorch, translate};
use super::rules::Rules;
use super::slots::{self, Slot};
use super::{Fingerprints, convert, fingerprint, require_same_base};
use crate::error::{Error, Result, refuse};
use crate::precision::is_half;

/// Loads weights, a tensor at a time, usually in `configure_model`.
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
    pub(crate) path: PathBuf,
    is_pytorch: bool,
    is_partial: bool,
    is_lazy: bool,
    /// A checkpoint holds what a model really had, so its values are taken as they are.
    is_checkpoint: bool,
    rules: Rules,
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

/// A file's tensors under their new names, each with its name in the file.
type Source = BTreeMap<String, (String, burn_pack::Tensor)>;

impl Load {
    /// Loads strictly: the model and the file must have the same tensors, in the same shapes. A tied weight
    /// may be there under any of its names.
    ///
    /// `path` is a checkpoint's folder, a safetensors file, an index of shards, or a folder that holds
    /// `model.safetensors` or `model.safetensors.index.json`. With the feature `object-store` it may be in a bucket.
    pub fn from_path(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            is_pytorch: false,
            is_partial: false,
            is_lazy: false,
            is_checkpoint: false,
            rules: Rules::default(),
        }
    }

    /// For tensors that have been read from the checkpoint's `file`.
    pub(crate) fn of_checkpoint(file: impl Into<PathBuf>) -> Self {
        Self { is_checkpoint: true, ..Self::from_path(file) }
    }

    /// The file has PyTorch's layouts and names, as Hugging Face's do. 16-bit floats are widened to f32.
    pub fn pytorch(self) -> Self {
        Self { is_pytorch: true, ..self }
    }

    /// Allows missing and unused tensors, as long as one is loaded. A wrong shape is still an error.
    pub fn partial(self) -> Self {
        Self { is_partial: true, ..self }
    }

    /// Checks names and shapes now, and reads each weight at its first use, as burn draws random ones. A
    /// resumed run then never reads what its checkpoint replaces, and a pipeline reads each weight onto its
    /// own device. The file must not be changed in place meanwhile: a read that fails then panics.
    pub fn lazy(self) -> Self {
        Self { is_lazy: true, ..self }
    }

    /// Replaces the whole path components `from` by `to` in the file's names. An empty `from` puts `to`
    /// in front of every name, and an empty `to` drops the components. A `*` in `from` is any one
    /// component, and fills the next `*` in `to`. Renames apply in order.
    pub fn rename(mut self, from: &str, to: &str) -> Self {
        self.rules.renames.push((from.to_owned(), to.to_owned()));
        self
    }

    /// Leaves out the file's tensors that match `pattern`, before any renaming.
    pub fn skip(mut self, pattern: &str) -> Self {
        self.rules.skipped.push(pattern.to_owned());
        self
    }

    /// Says whether the file holds the matrices under `pattern` transposed against the model, which may be
    /// named as in either. With [`pytorch`](Self::pytorch) the default is that just linear weights are.
    pub fn transposed(mut self, pattern: &str, is_transposed: bool) -> Self {
        self.rules.transposed.push((pattern.to_owned(), is_transposed));
        self
    }

    /// `model` must already have the weights that a checkpoint has `omitted`.
    pub(crate) fn apply_to_base<M: Module>(
        &self,
        tensors: Vec<burn_pack::Tensor>,
        omitted: Fingerprints,
        model: M,
    ) -> Result<Loaded<M>> {
        let check = || {
            let omitted =
                self.rules.apply(omitted, String::eq)?.into_iter().map(|(name, (_, saved))| (name, saved));
            let omitted: Fingerprints = omitted.collect();
            if !omitted.is_empty() {
                let base =
                    model.collect(None, None, false).into_iter().filter(|it| omitted.contains_key(&it.name));
                let found: Result<_, String> =
                    base.map(|it| Ok((it.name.clone(), fingerprint(&it)?))).collect();
                require_same_base(&omitted, &found?)?;
            }
            Ok(omitted)
        };
        let omitted = check().map_err(|reason: String| Error::checkpoint(&self.path, reason))?;
        self.apply(tensors, &omitted, model)
    }

    /// The tensors in `kept` are not in the file, and are not missed.
    pub(crate) fn apply<M: Module>(
        &self,
        tensors: Vec<burn_pack::Tensor>,
        kept: &Fingerprints,
        model: M,
    ) -> Result<Loaded<M>> {
        if intercepts(&model).iter().any(|(_, intercept)| intercept.source.is_some()) {
            refuse!(
                "this model takes its weights from `fsdp`'s shards, and would ignore loaded ones; load into a new model"
            );
        }
        let load = || {
            let Matching { values, missing, unused } = self.match_up(&slots::of(&model), tensors, kept)?;
            Ok(Loaded { model: assign(model, values, self.is_lazy)?, missing, unused })
        };
        load().map_err(|reason: String| Error::checkpoint(&self.path, reason))
    }

    fn source(&self, tensors: Vec<burn_pack::Tensor>) -> Result<Source, String> {
        let is_counter = |name: &str| self.is_pytorch && name.ends_with("num_batches_tracked");
        let named = tensors.into_iter().filter(|it| !is_counter(&it.name)).map(|it| (it.name.clone(), it));
        self.rules.apply(named, |one, other| fingerprint(one) == fingerprint(other))
    }

    fn match_up(
        &self,
        slots: &[Slot],
        tensors: Vec<burn_pack::Tensor>,
        kept: &Fingerprints,
    ) -> Result<Matching, String> {
        let (source, in_pytorch) = (self.source(tensors)?, translate(slots));
        let paths: Vec<_> = slots.iter().map(Slot::path).collect();
        let names = source.iter().flat_map(|(new, (old, _))| [new, old]).chain(&paths);
        self.rules.require_matches(&names.map(String::as_str).collect::<Vec<_>>())?;

        let (mut values, mut used) = (Vec::new(), BTreeSet::new());
        for (slot, in_pytorch) in slots.iter().zip(&in_pytorch) {
            let found = self.find(slot, in_pytorch, &source)?;
            used.extend(found.as_ref().map(|(name, _)| *name));
            values.push(found.map(|(_, value)| value));
        }
        // burn gives a cloned batch-norm layer the same ids, and statistics of its own.
        let values =
            share_among_tied(slots, values, |slot| self.is_checkpoint || slot.is_running_statistic())?;

        let is_missing = |(path, value): &(String, &Option<_>)| value.is_none() && !kept.contains_key(path);
        let mut missing: Vec<_> =
            paths.into_iter().zip(&values).filter(is_missing).map(|(path, _)| path).collect();
        missing.sort();
        let unused: Vec<_> = source.keys().filter(|name| !used.contains(name)).cloned().collect();
        if !self.is_partial || used.is_empty() {
            require_same_tensors(missing.first(), unused.first())?;
        }
        Ok(Matching { values, missing, unused })
    }

    /// The name in `source` that fills `slot`, and its tensor in the slot's saved form.
    fn find<'s>(
        &self,
        slot: &Slot,
        in_pytorch: &InPyTorch,
        source: &'s Source,
    ) -> Result<Option<(&'s String, burn_pack::Tensor)>, String> {
        let path = slot.path();
        let mut candidates = vec![(path.clone(), None)];
        if self.is_pytorch {
            let without_variants = slot.fields().iter().map(|(_, name)| *name).collect::<Vec<_>>().join(".");
            candidates = vec![(without_variants, None), (in_pytorch.name.clone(), None)];
            candidates.extend(in_pytorch.details.packed.iter().map(|part| (part.name.clone(), Some(part))));
        }
        let found =
            candidates.into_iter().find_map(|(name, part)| Some((source.get_key_value(&name)?, part)));
        let Some(((name, (in_file, whole)), part)) = found else { return Ok(None) };
        if !slot.kind.accepts(whole.dtype) {
            return Err(format!("`{in_file}` is of type {}, which `{path}` cannot take", whole.dtype.name()));
        }
        if self.is_checkpoint && slot.is_quantized != matches!(whole.dtype, DType::QFloat(_)) {
            let place = if slot.is_quantized {
                "the model and not in the file"
            } else {
                "the file and not in the model"
            };
            return Err(format!("`{path}` is quantized in {place}; build the model as it was saved"));
        }

        let by_rule = self.rules.is_transposed(&[in_file, name, &path]).map(|it| it != slot.is_column_major);
        let is_transposed = by_rule.unwrap_or(self.is_pytorch && in_pytorch.is_transposed);
        let value =
            part.map_or(Some(whole.clone()), |part| convert::part(whole.clone(), part.index, part.count));
        let value = value.map(|value| convert::transposed_if(is_transposed, value));
        let Some(value) = value.filter(|value| value.shape[..] == slot.saved_shape) else {
            return Err(shape_mismatch(in_file, &whole.shape, slot, is_transposed));
        };
        let is_widened = self.is_pytorch && is_half(value.dtype);
        Ok(Some((name, if is_widened { convert::cast(value, DType::F32) } else { value })))
    }
}

struct Matching {
    /// For each slot.
    values: Vec<Option<Value>>,
    missing: Vec<String>,
    unused: Vec<String>,
}

/// Gives every use of a tied weight the value that the file has for any. Uses with different values keep them if
/// they `may_differ`.
fn share_among_tied(
    slots: &[Slot],
    found: Vec<Option<burn_pack::Tensor>>,
    may_differ: impl Fn(&Slot) -> bool,
) -> Result<Vec<Option<Value>>, String> {
    let as_used = |slot: &Slot, value| convert::transposed_if(slot.is_column_major, value);
    let mut first_values = HashMap::new();
    for (index, (slot, value)) in slots.iter().zip(&found).enumerate() {
        if let Some(value) = value {
            first_values.entry(slot.id).or_insert_with(|| (index, as_used(slot, value.clone())));
        }
    }
    let share = |(index, (slot, own)): (usize, (&Slot, Option<burn_pack::Tensor>))| {
        let Some((first, shared)) = first_values.get(&slot.id) else { return Ok(None) };
        let shared =
            Some(as_used(slot, shared.clone())).filter(|shared| shared.shape[..] == slot.saved_shape);
        match (own, shared) {
            (Some(own), Some(shared)) if index != *first && fingerprint(&own)? != fingerprint(&shared)? => {
                if may_differ(slot) {
                    return Ok(Some(Value { tensor: own, is_shared: false }));
                }
                Err(format!(
                    "`{}` and `{}` differ, and are one tied weight in the model; untie it, or skip one of them",
                    shared.name, own.name
                ))
            }
            (own, shared) => Ok(own.or(shared).map(|tensor| Value { tensor, is_shared: true })),
        }
    };
    slots.iter().zip(found).enumerate().map(share).collect()
}

fn shape_mismatch(name: &str, shape: &[usize], slot: &Slot, is_transposed: bool) -> String {
    let mut expected = slot.saved_shape.clone();
    let mut message = format!("`{name}` has shape {shape:?} in the file and {expected:?} in the model");
    if is_transposed && expected.len() == 2 {
        expected.reverse();
        message += &format!(", which takes it transposed, as {expected:?}");
    }
    if shape.len() == 2 && shape.iter().rev().eq(&expected) {
        let setting = is_transposed == slot.is_column_major;
        message += &format!("; if that is the file's layout, say so with `transposed(pattern, {setting})`");
    }
    message
}

fn require_same_tensors(missing: Option<&String>, unused: Option<&String>) -> Result<(), String> {
    let fault = match (missing, unused) {
        (Some(missing), Some(unused)) => {
            format!("it lacks `{missing}`, and the model has no place for its `{unused}`")
        }
        (Some(missing), None) => format!("it lacks `{missing}`"),
        (None, Some(unused)) => format!("this one has no place for its `{unused}`"),
        (None, None) => return Ok(()),
    };
    Err(format!("it is for another model: {fault}"))
}
