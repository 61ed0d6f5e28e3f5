//! LoRA and QLoRA with PEFT's conventions, on burn's adapters.

use anyhow::Result;
use burn::module::{LoraAdapter, Param, Reparameterizer};
use burn::nn::Initializer;
use burn::prelude::*;
use burn::tensor::quantization::{BlockLayout, QuantScheme};
use fulmen_core::internal::{refuse, suggest};

use crate::Architecture;
use crate::architecture::is_in_head;

const LARGEST_RANK: usize = 4096;

/// Freezes a model, but for a task's head, and adds trainable low-rank adapters to some of its linear layers.
///
/// Set the trainer's `checkpoint_frozen_weights` to false, and checkpoints hold only what trains.
#[doc(alias = "LoraConfig")]
#[derive(Clone, Debug)]
#[must_use]
pub struct Lora {
    rank: usize,
    alpha: f64,
    targets: Vec<String>,
    quantization: Option<QuantScheme>,
}

impl Lora {
    /// Adapters of `rank` on the architecture's [usual layers](Architecture::lora_targets), with twice that alpha.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f64, targets: Vec::new(), quantization: None }
    }

    /// An adapter's product is scaled by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adapts these of the architecture's [linear layers](Architecture::linear_layers) instead.
    #[doc(alias = "target_modules")]
    pub fn targets(self, layers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: layers.into_iter().map(Into::into).collect(), ..self }
    }

    /// QLoRA: also quantizes all linear layers in the blocks, one at a time as they are loaded.
    pub fn quantized(self, scheme: QuantScheme) -> Self {
        Self { quantization: Some(scheme), ..self }
    }

    /// `model` with adapters that change nothing yet.
    #[doc(alias = "get_peft_model")]
    pub fn apply<M: Architecture>(&self, model: M) -> Result<M> {
        let Self { rank, alpha, .. } = *self;
        if !((1..=LARGEST_RANK).contains(&rank) && alpha > 0.0 && alpha.is_finite()) {
            refuse!(
                "LoRA of rank {rank} and alpha {alpha} is out of range; give a rank from 1 to {LARGEST_RANK}, and an alpha above 0"
            );
        }
        let (linear_layers, is_in_head) = (model.linear_layers(), is_in_head::<M>);
        let mut targets: Vec<_> = self.targets.iter().map(String::as_str).collect();
        if targets.is_empty() {
            targets = model.lora_targets().to_vec();
        }
        if let Some(unknown) = targets.iter().find(|target| !linear_layers.contains(target)) {
            refuse!("LoRA cannot adapt `{unknown}`; {}", suggest(unknown, linear_layers.iter().copied()));
        }
        if targets.is_empty() {
            refuse!("this architecture has no linear layers for LoRA to adapt; freeze a part of it instead");
        }
        let mut failure = None;
        let model = model.apply_reparameterization(Attach {
            lora: self,
            targets,
            linear_layers,
            is_in_head,
            failure: &mut failure,
        });
        failure.map_or(Ok(model), |message| refuse!("{message}"))
    }
}

struct Attach<'a> {
    lora: &'a Lora,
    targets: Vec<&'a str>,
    linear_layers: &'a [&'a str],
    is_in_head: fn(&str) -> bool,
    failure: &'a mut Option<String>,
}

impl Reparameterizer for Attach<'_> {
    type Reparam = LoraAdapter;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        weight: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<LoraAdapter>) {
        if (self.is_in_head)(path) {
            return (weight, None);
        }
        let mut weight = weight.set_require_grad(false);
        let layer = path.strip_suffix(".weight").and_then(|module| module.rsplit('.').next());
        let Some(layer) = layer.filter(|layer| self.linear_layers.contains(layer)) else {
            return (weight, None);
        };
        let (&Lora { rank, alpha, .. }, shape, device) =
            (self.lora, weight.lazy_shape(), weight.lazy_device());
        if let Some(scheme) = &self.lora.quantization {
            if scheme.block_size().is_none_or(|block| BlockLayout::new(&shape, &block).divides()) {
                weight = weight.map(|tensor| tensor.quantize_dynamic(scheme));
            } else {
                let shape = shape.to_vec();
                self.failure.get_or_insert(format!(
                    "`{path}` has shape {shape:?}, which the quantization's blocks do not divide; choose smaller ones"
                ));
            }
        }
        let bound = (shape[0] as f64).sqrt().recip();
        let adapter = self.targets.contains(&layer).then(|| LoraAdapter {
            a: Initializer::Uniform { min: -bound, max: bound }.init([shape[0], rank], &device),
            b: Initializer::Zeros.init([rank, shape[1]], &device),
            scale: alpha / rank as f64,
        });
        (weight, adapter)
    }
}
