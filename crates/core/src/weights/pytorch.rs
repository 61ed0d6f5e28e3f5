//! How PyTorch names, lays out and packs the tensors of burn's layers.

use std::collections::{BTreeMap, HashMap};

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::Tensor;
use fulmen_autodiff::internal::intercepts;
use serde::{Deserialize, Serialize};

use super::slots::{self, Slot};

/// The suffixes that turn a weight's name into the names of its two LoRA factors.
pub(crate) const LORA_FACTORS: [&str; 2] = [".lora.a", ".lora.b"];

/// The tensors that PyTorch keeps differently. Only a model knows its layers, so a checkpoint saves this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Translation(BTreeMap<String, InPyTorch>);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct InPyTorch {
    pub(super) name: String,
    /// Whether PyTorch's tensor is the transpose of the saved one.
    pub(super) is_transposed: bool,
    #[serde(flatten)]
    pub(super) details: Details,
}

/// What format version 1 does not have.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Details {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_column_major: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) packed: Option<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) lora_scale: Option<f32>,
    /// The name of another reparameterization than LoRA that the tensor is a part of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reparameterization: Option<String>,
}

/// One of `count` equal runs of rows in PyTorch's tensor `name`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) name: String,
    pub(super) index: usize,
    pub(super) count: usize,
}

impl InPyTorch {
    fn unchanged(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }
}

impl Translation {
    /// `model` must be in evaluation mode, and so share no running statistics.
    pub(crate) fn of(model: impl Module) -> Self {
        let slots = slots::of(&model);
        let mut all: BTreeMap<_, _> = slots.iter().map(Slot::path).zip(translate(&slots)).collect();
        for (weight, scale) in lora_scales(model, &slots) {
            all.get_mut(&weight).expect("an adapter has a base").details.lora_scale = Some(scale);
        }
        all.retain(|ours, theirs| *theirs != InPyTorch::unchanged(ours));
        Self(all)
    }

    pub(super) fn get(&self, ours: &str) -> InPyTorch {
        self.0.get(ours).cloned().unwrap_or_else(|| InPyTorch::unchanged(ours))
    }

    /// By the path of the adapted weight.
    pub(crate) fn lora_scales(&self) -> BTreeMap<String, f32> {
        self.0.iter().filter_map(|(ours, theirs)| Some((ours.clone(), theirs.details.lora_scale?))).collect()
    }

    pub(crate) fn fits_version_1(&self) -> bool {
        self.0.values().all(|theirs| theirs.details == Details::default())
    }
}

/// PyTorch's form of each slot.
pub(super) fn translate(slots: &[Slot]) -> Vec<InPyTorch> {
    let parts = packed_parts(slots);
    let translate = |(slot, packed): (&Slot, _)| {
        let mut fields = slot.fields();
        if let Some((layer, name)) = fields.last_mut() {
            let is_norm = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RmsNorm"].contains(layer);
            match (*layer, *name) {
                (_, "gamma") if is_norm => *name = "weight",
                (_, "beta") if is_norm => *name = "bias",
                ("PRelu", "alpha") => *name = "weight",
                _ => {}
            }
        }
        let is_lora = fields.iter().any(|(layer, _)| *layer == "LoraAdapter");
        let reparameterization = slot.reparameterization().filter(|_| !is_lora).map(str::to_owned);
        let Slot { is_column_major, .. } = *slot;
        InPyTorch {
            name: joined(&fields, []),
            is_transposed: slot.is_linear_weight() && !is_column_major,
            details: Details { is_column_major, packed, lora_scale: None, reparameterization },
        }
    };
    slots.iter().zip(parts).map(translate).collect()
}

fn joined<const N: usize>(fields: &[(&str, &str)], more: [&str; N]) -> String {
    fields.iter().map(|(_, name)| *name).chain(more).collect::<Vec<_>>().join(".")
}

/// A layer that lacks a part, or whose parts differ in shape, has no counterpart in PyTorch and stays unpacked.
fn packed_parts(slots: &[Slot]) -> Vec<Option<Part>> {
    let mut parts: Vec<_> = slots.iter().map(|slot| packed_part(&slot.fields())).collect();
    let mut sizes: HashMap<String, Vec<usize>> = HashMap::new();
    for (slot, part) in slots.iter().zip(&parts) {
        if let Some(part) = part {
            sizes.entry(part.name.clone()).or_default().push(slot.saved_shape.iter().product());
        }
    }
    let is_whole = |name: &str, count: usize| {
        sizes
            .get(name)
            .is_some_and(|sizes| sizes.len() == count && sizes.iter().all(|size| *size == sizes[0]))
    };
    for part in &mut parts {
        part.take_if(|part| match part.name.rsplit_once("out_proj.") {
            Some((layer, _)) if part.count == 1 => !is_whole(&format!("{layer}in_proj_weight"), 3),
            _ => !is_whole(&part.name, part.count),
        });
    }
    parts
}

fn packed_part(fields: &[(&str, &str)]) -> Option<Part> {
    let part = |name, order: &[&str], own: &str| {
        Some(Part { name, index: order.iter().position(|other| *other == own)?, count: order.len() })
    };
    match *fields {
        [ref outer @ .., ("MultiHeadAttention", "output"), ("Linear", field)] => {
            Some(Part { name: joined(outer, ["out_proj", field]), index: 0, count: 1 })
        }
        [ref outer @ .., ("MultiHeadAttention", projection), ("Linear", field)] => {
            part(joined(outer, [&format!("in_proj_{field}")]), &["query", "key", "value"], projection)
        }
        [ref outer @ .., (cell, gate), ("GateController", transform), ("Linear", field)] => {
            let gates: &[&str] = match cell {
                "Lstm" => &["input_gate", "forget_gate", "cell_gate", "output_gate"],
                "Gru" => &["reset_gate", "update_gate", "new_gate"],
                "Rnn" => &["gate"],
                _ => return None,
            };
            let (outer, direction) = match outer {
                [outer @ .., ("BiLstm" | "BiGru" | "BiRnn", "reverse")] => (outer, "_reverse"),
                [outer @ .., ("BiLstm" | "BiGru" | "BiRnn", _)] | outer => (outer, ""),
            };
            let source = if transform == "input_transform" { "ih" } else { "hh" };
            part(joined(outer, [&format!("{field}_{source}_l0{direction}")]), gates, gate)
        }
        _ => None,
    }
}

/// The scale of each adapted weight. Visitors never see an adapter itself, so this merges a copy whose
/// bases are a 0 and whose factors are a 1, and reads what that gives.
fn lora_scales(model: impl Module, slots: &[Slot]) -> Vec<(String, f32)> {
    // A model that gathers its weights must not be merged, and shows its adapters.
    let adapters = intercepts(&model).into_iter().filter_map(|(_, it)| it.adapter);
    let shown: HashMap<_, _> = adapters.map(|adapter| (adapter.a.id, adapter.scale as f32)).collect();
    if !shown.is_empty() {
        let of_factor = |slot: &Slot| {
            Some((slot.path().strip_suffix(LORA_FACTORS[0])?.to_owned(), *shown.get(&slot.id)?))
        };
        return slots.iter().filter_map(of_factor).collect();
    }
    let factors = slots.iter().filter(|slot| slot.fields().last() == Some(&("LoraAdapter", "a")));
    let weights = factors.filter_map(|slot| Some(slot.path().strip_suffix(LORA_FACTORS[0])?.to_owned()));
    let mut probe = ScaleProbe { path: Vec::new(), scales: weights.map(|weight| (weight, 0.0)).collect() };
    if !probe.scales.is_empty() {
        model.map(&mut probe).materialize().visit(&mut probe);
    }
    probe.scales.into_iter().collect()
}

struct ScaleProbe {
    path: Vec<String>,
    scales: BTreeMap<String, f32>,
}

impl ModuleMapper for ScaleProbe {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let path = self.path.join(".");
        let base = LORA_FACTORS.iter().find_map(|factor| path.strip_suffix(factor));
        if !self.scales.contains_key(base.unwrap_or(&path)) {
            return param;
        }
        param.map(|old| Tensor::full([1; D], u8::from(base.is_some()), &old.device()))
    }
}

impl ModuleVisitor for ScaleProbe {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(scale) = self.scales.get_mut(&self.path.join(".")) {
            *scale = param.val().into_scalar();
        }
    }
}
