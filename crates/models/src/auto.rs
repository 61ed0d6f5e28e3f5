//! Whichever language model a configuration names.

use anyhow::Result;
use burn::prelude::*;
use fulmen_core::pipeline::Stages;
use fulmen_kernels::ops::Weight;

use crate::{Architecture, CausalLm, Gpt2, Llama, ModelConfig, Naming};

/// The language model that a `config.json` names, as with transformers' `AutoModelForCausalLM`. Its paths
/// begin with the variant's name.
#[doc(alias = "AutoModelForCausalLM")]
#[derive(Module, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant is its type")]
#[allow(clippy::large_enum_variant, reason = "a model is never kept in numbers")]
pub enum AutoCausalLm {
    Gpt2(Gpt2),
    Llama(Llama),
}

macro_rules! either {
    ($auto:expr, $model:ident => $body:expr) => {
        match $auto {
            AutoCausalLm::Gpt2($model) => $body,
            AutoCausalLm::Llama($model) => $body,
        }
    };
}

impl CausalLm for AutoCausalLm {
    fn hidden_states(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        either!(self, model => model.hidden_states(tokens))
    }

    fn stages<B: 'static>(&self, tokens: fn(&B) -> Tensor<2, Int>) -> Stages<Self, B> {
        match self {
            Self::Gpt2(model) => model.stages(tokens).within("Gpt2", |auto| match auto {
                Self::Gpt2(model) => model,
                Self::Llama(_) => unreachable!("a model keeps its variant"),
            }),
            Self::Llama(model) => model.stages(tokens).within("Llama", |auto| match auto {
                Self::Llama(model) => model,
                Self::Gpt2(_) => unreachable!("a model keeps its variant"),
            }),
        }
    }

    fn output_weight(&self) -> Weight {
        either!(self, model => model.output_weight())
    }

    fn max_positions(&self) -> usize {
        either!(self, model => model.max_positions())
    }
}

impl Architecture for AutoCausalLm {
    fn from_config(config: &ModelConfig, device: &Device) -> Result<Self> {
        config.require_type("AutoCausalLm", &["gpt2", "llama", "mistral", "qwen2"])?;
        match config.model_type() {
            "gpt2" => Gpt2::from_config(config, device).map(Self::Gpt2),
            _ => Llama::from_config(config, device).map(Self::Llama),
        }
    }

    fn naming(config: &ModelConfig) -> Naming {
        if config.model_type() == "gpt2" { Gpt2::naming(config) } else { Llama::naming(config) }
    }

    fn linear_layers(&self) -> &'static [&'static str] {
        either!(self, model => model.linear_layers())
    }

    fn lora_targets(&self) -> &'static [&'static str] {
        either!(self, model => model.lora_targets())
    }
}
