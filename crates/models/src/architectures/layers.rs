//! The pieces that the transformers share.

use anyhow::{Result, bail, ensure};
use burn::nn::{Dropout, DropoutConfig, Embedding, Initializer, Linear};
use burn::prelude::*;
use fulmen_kernels::ops::{self, Attention};

use crate::ModelConfig;

/// Makes layers with transformers' initial weights.
pub(super) struct Init<'a> {
    normal: Initializer,
    device: &'a Device,
}

impl<'a> Init<'a> {
    pub(super) fn new(config: &ModelConfig, device: &'a Device) -> Result<Self> {
        let std = config.get("initializer_range", 0.02)?;
        ensure!(std >= 0.0, "initializer_range = {std} is out of range; it must not be negative");
        Ok(Self { normal: Initializer::Normal { mean: 0.0, std }, device })
    }

    pub(super) fn linear(&self, inputs: usize, outputs: usize, has_bias: bool) -> Linear {
        Linear {
            weight: self.normal.init([inputs, outputs], self.device),
            bias: has_bias.then(|| Initializer::Zeros.init([outputs], self.device)),
        }
    }

    pub(super) fn embedding(&self, rows: usize, width: usize) -> Embedding {
        Embedding { weight: self.normal.init([rows, width], self.device) }
    }
}

pub(super) fn dropout(config: &ModelConfig, keys: &str, default: f64) -> Result<Dropout> {
    let rate = config.get(keys, default)?;
    ensure!((0.0..1.0).contains(&rate), "{keys} = {rate} is out of range; it must be from 0 to below 1");
    Ok(DropoutConfig::new(rate).init())
}

/// It is 0 if the module is frozen.
fn probability(dropout: &Dropout) -> f64 {
    if dropout.training.is_enabled() { dropout.prob } else { 0.0 }
}

pub(super) fn drop_out<const D: usize>(dropout: &Dropout, x: Tensor<D>) -> Tensor<D> {
    ops::dropout(x, probability(dropout))
}

pub(super) fn attention_with(dropout: &Dropout) -> Attention {
    Attention::default().dropout(probability(dropout))
}

/// From `[batch, length, width]` to `[batch, length, heads, size]`.
pub(super) fn split_heads(x: Tensor<3>, size: usize) -> Tensor<4> {
    let [batch, length, width] = x.dims();
    assert!(length > 0, "the batch's sequences have no tokens; leave out empty texts");
    x.reshape([batch, length, width / size, size])
}

/// The `[1, length, width]` rows of the first positions.
pub(super) fn positions(table: &Embedding, length: usize) -> Tensor<3> {
    let [most, _] = table.weight.dims();
    assert!(length <= most, "a sequence has {length} tokens, and the model takes at most {most}");
    table.weight.val().narrow(0, 0, length).unsqueeze()
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Activation {
    Gelu,
    GeluTanh,
    Relu,
}

impl Activation {
    pub(super) fn from_config(config: &ModelConfig, keys: &str, default: &str) -> Result<Self> {
        Ok(match config.get(keys, default.to_owned())?.as_str() {
            "gelu" => Self::Gelu,
            "gelu_new" | "gelu_pytorch_tanh" => Self::GeluTanh,
            "relu" => Self::Relu,
            other => bail!("{keys} = {other:?} is not supported; choose a model with gelu, gelu_new or relu"),
        })
    }

    pub(super) fn apply(self, x: Tensor<3>) -> Tensor<3> {
        match self {
            Self::Gelu => ops::gelu(x),
            Self::GeluTanh => ops::gelu_tanh(x),
            Self::Relu => ops::relu(x),
        }
    }
}
