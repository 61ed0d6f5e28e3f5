//! GPT-2.

use anyhow::Result;
use burn::nn::{Dropout, Embedding, LayerNorm, LayerNormConfig, Linear};
use burn::prelude::*;
use fulmen_core::pipeline::Stages;
use fulmen_kernels::Tuned;
use fulmen_kernels::ops::{self, Weight};

use super::layers::{Activation, Init, attention_with, drop_out, dropout, positions, split_heads};
use crate::architecture::in_layers;
use crate::{Architecture, CausalLm, ModelConfig, Naming};

/// GPT-2, as transformers' `GPT2LMHeadModel`.
#[derive(Module, Debug)]
pub struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    dropout: Dropout,
    h: Vec<Block>,
    ln_f: LayerNorm,
    /// There is none when the output layer is tied to `wte`.
    lm_head: Option<Embedding>,
}

#[derive(Module, Debug)]
struct Block {
    ln_1: LayerNorm,
    c_attn: Linear,
    attn_dropout: Dropout,
    attn_proj: Linear,
    ln_2: LayerNorm,
    c_fc: Linear,
    mlp_proj: Linear,
    dropout: Dropout,
    head_size: usize,
    #[module(skip)]
    activation: Activation,
}

impl Block {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        ops::recomputable(self, x, Self::compute)
    }

    fn compute(&self, x: Tensor<3>) -> Tensor<3> {
        let (packed, [_, _, width]) = (self.c_attn.tuned(self.ln_1.tuned(x.clone())), x.dims());
        let [query, key, value] =
            [0, 1, 2].map(|part| split_heads(packed.clone().narrow(2, part * width, width), self.head_size));
        let context = ops::attention(query, key, value, attention_with(&self.attn_dropout).causal());
        let x = drop_out(&self.dropout, self.attn_proj.tuned(context.flatten::<3>(2, 3))) + x;
        let inner = self.activation.apply(self.c_fc.tuned(self.ln_2.tuned(x.clone())));
        drop_out(&self.dropout, self.mlp_proj.tuned(inner)) + x
    }
}

impl Gpt2 {
    fn embed(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let [_, length] = tokens.dims();
        drop_out(
            &self.dropout,
            ops::embedding(self.wte.weight.val(), tokens, None) + positions(&self.wpe, length),
        )
    }
}

impl CausalLm for Gpt2 {
    fn hidden_states(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        self.ln_f.tuned(self.h.iter().fold(self.embed(tokens), |x, block| block.forward(x)))
    }

    fn stages<B: 'static>(&self, tokens: fn(&B) -> Tensor<2, Int>) -> Stages<Self, B> {
        let input = Stages::with_input(move |batch, _| tokens(batch));
        let mut stages = input.stage("wte", |model: &Self, tokens| Ok(model.embed(tokens))).owning("wpe");
        for index in 0..self.h.len() {
            stages = stages.stage(format!("h.{index}"), move |model, x| Ok(model.h[index].forward(x)));
        }
        let stages = stages.stage("ln_f", |model, x| Ok(model.ln_f.tuned(x)));
        if self.lm_head.is_some() { stages.owning("lm_head") } else { stages.sharing("wte") }.build()
    }

    fn output_weight(&self) -> Weight {
        Weight::from(&self.lm_head.as_ref().unwrap_or(&self.wte).weight).transposed()
    }

    fn max_positions(&self) -> usize {
        self.wpe.weight.lazy_shape()[0]
    }
}

impl Architecture for Gpt2 {
    fn from_config(config: &ModelConfig, device: &Device) -> Result<Self> {
        config.require_type("Gpt2", &["gpt2"])?;
        config.require("is_causal", true)?;
        config.require("add_cross_attention", false)?;
        config.require("scale_attn_by_inverse_layer_idx", false)?;
        config.require("scale_attn_weights", true)?;
        let (vocabulary, width) = (config.vocab_size()?, config.size("hidden_size|n_embd", 768)?);
        let (inner, init) = (config.size("n_inner", 4 * width)?, Init::new(config, device)?);
        let norm = LayerNormConfig::new(width).with_epsilon(config.get("layer_norm_epsilon", 1e-5)?);
        let block = |_| {
            Ok(Block {
                ln_1: norm.init(device),
                c_attn: init.linear(width, 3 * width, true),
                attn_dropout: dropout(config, "attn_pdrop", 0.1)?,
                attn_proj: init.linear(width, width, true),
                ln_2: norm.init(device),
                c_fc: init.linear(width, inner, true),
                mlp_proj: init.linear(inner, width, true),
                dropout: dropout(config, "resid_pdrop", 0.1)?,
                head_size: ModelConfig::head_size(width, config.size("num_attention_heads|n_head", 12)?)?,
                activation: Activation::from_config(config, "activation_function", "gelu_new")?,
            })
        };
        Ok(Self {
            wte: init.embedding(vocabulary, width),
            wpe: init.embedding(config.max_positions()?, width),
            dropout: dropout(config, "embd_pdrop", 0.1)?,
            h: (0..config.layers("num_hidden_layers|n_layer", 12)?).map(block).collect::<Result<_>>()?,
            ln_f: norm.init(device),
            lm_head: (!config.get("tie_word_embeddings", true)?).then(|| init.embedding(vocabulary, width)),
        })
    }

    fn linear_layers(&self) -> &'static [&'static str] {
        &["c_attn", "attn_proj", "c_fc", "mlp_proj"]
    }

    fn lora_targets(&self) -> &'static [&'static str] {
        &["c_attn"]
    }

    fn naming(config: &ModelConfig) -> Naming {
        let modules = [
            ("c_attn", "attn.c_attn"),
            ("attn_proj", "attn.c_proj"),
            ("c_fc", "mlp.c_fc"),
            ("mlp_proj", "mlp.c_proj"),
        ];
        Naming {
            class: Some("GPT2LMHeadModel"),
            task: Some("CAUSAL_LM"),
            prefix: "transformer",
            outside_prefix: &["lm_head"],
            renames: in_layers("h", "h", &modules),
            tied: matches!(config.get("tie_word_embeddings", true), Ok(true)).then_some(("lm_head", "wte")),
            unused: &["*.attn.bias", "*.attn.masked_bias"],
            untransposed: Some("*.c_*"),
        }
    }
}
