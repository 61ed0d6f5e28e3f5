//! Llama, and the models that differ from it only in their settings.

use anyhow::{Result, ensure};
use burn::nn::{Dropout, Embedding, Linear, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use fulmen_core::pipeline::Stages;
use fulmen_kernels::Tuned;
use fulmen_kernels::ops::{self, Weight};
use serde_json::Value;

use super::layers::{Init, attention_with, dropout, split_heads};
use crate::architecture::in_layers;
use crate::{Architecture, CausalLm, ModelConfig, Naming};

/// transformers' `LlamaForCausalLM`, SmolLM2 among them, and Mistral and Qwen2 without a sliding window.
#[derive(Module, Debug)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
    /// There is none when the output layer is tied to `embed_tokens`.
    lm_head: Option<Embedding>,
    max_positions: usize,
    #[module(skip)]
    padding_token: Option<i64>,
}

#[derive(Module, Debug)]
struct Block {
    input_layernorm: RmsNorm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    attention_dropout: Dropout,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    head_size: usize,
    rope_theta: f64,
}

impl Block {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        ops::recomputable(self, x, Self::compute)
    }

    fn compute(&self, x: Tensor<3>) -> Tensor<3> {
        let normal = self.input_layernorm.tuned(x.clone());
        let [query, key, value] = [&self.q_proj, &self.k_proj, &self.v_proj]
            .map(|projection| split_heads(projection.tuned(normal.clone()), self.head_size));
        let [query, key] = [query, key].map(|heads| ops::rotary_embedding(heads, self.rope_theta));
        let context = ops::attention(query, key, value, attention_with(&self.attention_dropout).causal());
        let x = self.o_proj.tuned(context.flatten::<3>(2, 3)) + x;
        let normal = self.post_attention_layernorm.tuned(x.clone());
        self.down_proj.tuned(ops::swiglu(self.gate_proj.tuned(normal.clone()), self.up_proj.tuned(normal)))
            + x
    }
}

impl Llama {
    fn embed(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        ops::embedding(self.embed_tokens.weight.val(), tokens, self.padding_token)
    }
}

impl CausalLm for Llama {
    fn hidden_states(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        self.norm.tuned(self.layers.iter().fold(self.embed(tokens), |x, block| block.forward(x)))
    }

    fn stages<B: 'static>(&self, tokens: fn(&B) -> Tensor<2, Int>) -> Stages<Self, B> {
        let input = Stages::with_input(move |batch, _| tokens(batch));
        let mut stages = input.stage("embed_tokens", |model: &Self, tokens| Ok(model.embed(tokens)));
        for index in 0..self.layers.len() {
            stages =
                stages.stage(format!("layers.{index}"), move |model, x| Ok(model.layers[index].forward(x)));
        }
        let stages = stages.stage("norm", |model, x| Ok(model.norm.tuned(x)));
        if self.lm_head.is_some() { stages.owning("lm_head") } else { stages.sharing("embed_tokens") }.build()
    }

    fn output_weight(&self) -> Weight {
        Weight::from(&self.lm_head.as_ref().unwrap_or(&self.embed_tokens).weight).transposed()
    }

    fn max_positions(&self) -> usize {
        self.max_positions
    }
}

impl Architecture for Llama {
    fn from_config(config: &ModelConfig, device: &Device) -> Result<Self> {
        config.require_type("Llama", &["llama", "mistral", "qwen2"])?;
        config.require("is_causal", true)?;
        config.require("hidden_act", "silu")?;
        require_full_attention(config)?;
        let (vocabulary, width) = (config.vocab_size()?, config.size("hidden_size", None)?);
        let heads = config.size("num_attention_heads", 32)?;
        let kv_heads = config.size("num_key_value_heads", heads)?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "num_key_value_heads = {kv_heads} does not divide {heads} heads"
        );
        let head_size = config.size("head_dim", width / heads)?;
        ensure!(
            head_size.is_multiple_of(2),
            "a head has {head_size} features, which cannot be rotated in pairs"
        );
        let (inner, init) = (config.size("intermediate_size", None)?, Init::new(config, device)?);
        let (attention_bias, mlp_bias) =
            (config.get("attention_bias", false)?, config.get("mlp_bias", false)?);
        let input_bias = attention_bias || config.model_type() == "qwen2";
        let norm = RmsNormConfig::new(width).with_epsilon(config.get("rms_norm_eps", 1e-6)?);
        let block = |_| {
            Ok(Block {
                input_layernorm: norm.init(device),
                q_proj: init.linear(width, heads * head_size, input_bias),
                k_proj: init.linear(width, kv_heads * head_size, input_bias),
                v_proj: init.linear(width, kv_heads * head_size, input_bias),
                attention_dropout: dropout(config, "attention_dropout", 0.0)?,
                o_proj: init.linear(heads * head_size, width, attention_bias),
                post_attention_layernorm: norm.init(device),
                gate_proj: init.linear(width, inner, mlp_bias),
                up_proj: init.linear(width, inner, mlp_bias),
                down_proj: init.linear(inner, width, mlp_bias),
                head_size,
                rope_theta: rope_theta(config)?,
            })
        };
        Ok(Self {
            embed_tokens: init.embedding(vocabulary, width),
            layers: (0..config.layers("num_hidden_layers", 32)?).map(block).collect::<Result<_>>()?,
            norm: norm.init(device),
            lm_head: (!config.get("tie_word_embeddings", false)?).then(|| init.embedding(vocabulary, width)),
            max_positions: config.max_positions()?,
            padding_token: config.get("pad_token_id", None)?,
        })
    }

    fn linear_layers(&self) -> &'static [&'static str] {
        &["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    }

    fn lora_targets(&self) -> &'static [&'static str] {
        &["q_proj", "v_proj"]
    }

    fn naming(config: &ModelConfig) -> Naming {
        let modules = [
            ("q_proj", "self_attn.q_proj"),
            ("k_proj", "self_attn.k_proj"),
            ("v_proj", "self_attn.v_proj"),
            ("o_proj", "self_attn.o_proj"),
            ("gate_proj", "mlp.gate_proj"),
            ("up_proj", "mlp.up_proj"),
            ("down_proj", "mlp.down_proj"),
        ];
        let is_tied = matches!(config.get("tie_word_embeddings", false), Ok(true));
        Naming {
            class: Some(match config.model_type() {
                "mistral" => "MistralForCausalLM",
                "qwen2" => "Qwen2ForCausalLM",
                _ => "LlamaForCausalLM",
            }),
            task: Some("CAUSAL_LM"),
            prefix: "model",
            outside_prefix: &["lm_head"],
            renames: in_layers("layers", "layers", &modules),
            tied: is_tied.then_some(("lm_head", "embed_tokens")),
            unused: &["*.rotary_emb.inv_freq"],
            untransposed: None,
        }
    }
}

fn require_full_attention(config: &ModelConfig) -> Result<()> {
    if config.model_type() == "qwen2" {
        config.require("use_sliding_window", false)?;
    } else {
        let is_default = config.model_type() == "mistral" && !config.0.contains_key("sliding_window");
        ensure!(
            !is_default,
            "Mistral's default sliding_window is not supported; choose a model that has it null"
        );
        config.require("sliding_window", Value::Null)?;
    }
    let kinds: Vec<String> = config.get("layer_types", Vec::new())?;
    let other = kinds.iter().find(|kind| *kind != "full_attention");
    other.map_or(Ok(()), |kind| {
        anyhow::bail!("layer_types has {kind:?}, and only \"full_attention\" is supported")
    })
}

/// transformers 4 keeps the rotation's settings at the top and in `rope_scaling`, and 5 in `rope_parameters`.
fn rope_theta(config: &ModelConfig) -> Result<f64> {
    config.require("rope_interleaved", false)?;
    config.require("partial_rotary_factor", 1)?;
    let mut theta = config.get("rope_theta", 10_000.0)?;
    for key in ["rope_parameters", "rope_scaling"] {
        for (name, value) in config.get(key, serde_json::Map::new())? {
            match (name.as_str(), value.as_f64()) {
                ("rope_theta", Some(own)) => theta = own,
                ("partial_rotary_factor", Some(1.0)) => {}
                ("rope_type" | "type", _) if value == "default" => {}
                _ => anyhow::bail!(
                    "{key} = {} is not supported; choose a model with no rotary scaling",
                    config.0[key]
                ),
            }
        }
    }
    ensure!(theta > 0.0, "rope_theta = {theta} is out of range; it must be above 0");
    Ok(theta)
}
