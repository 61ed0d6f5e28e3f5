//! Training in 16 bits.
//!
//! burn has no autocast, so the whole model computes in one type. Steps get a working copy of the model
//! in that type; its gradients are widened, and everything after the backward pass is in f32.

mod loss_scale;
mod rounding;

use std::fmt;

use burn::tensor::{DType, FloatDType, Tensor};
pub(crate) use loss_scale::LossScale;
pub(crate) use rounding::round_stochastically;
use serde::{Deserialize, Serialize};

/// The float types that a model computes in and is kept in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Precision {
    /// `32-true`: f32 throughout.
    #[serde(rename = "32-true")]
    True32,
    /// `16-true`: computes in f16 with loss scaling, and keeps the weights in f16.
    #[serde(rename = "16-true")]
    True16,
    /// `bf16-true`: computes in bf16, and keeps the weights in bf16.
    #[serde(rename = "bf16-true")]
    TrueBf16,
    /// `16-mixed`: computes in f16 with loss scaling, and keeps the weights in f32.
    #[serde(rename = "16-mixed")]
    Mixed16,
    /// `bf16-mixed`: computes in bf16, and keeps the weights in f32.
    #[serde(rename = "bf16-mixed")]
    MixedBf16,
}

impl Precision {
    /// The type that steps compute in.
    pub fn compute_dtype(self) -> FloatDType {
        match self {
            Self::True32 => FloatDType::F32,
            Self::True16 | Self::Mixed16 => FloatDType::F16,
            Self::TrueBf16 | Self::MixedBf16 => FloatDType::BF16,
        }
    }

    /// The type that the weights are kept, saved and returned in.
    pub fn weight_dtype(self) -> FloatDType {
        if matches!(self, Self::Mixed16 | Self::MixedBf16) { FloatDType::F32 } else { self.compute_dtype() }
    }

    pub(crate) fn weight_bytes(self, elements: usize) -> usize {
        elements * DType::from(self.weight_dtype()).size()
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

pub(crate) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// Casts between f32 and the 16-bit types. An f64 or a quantized tensor is the user's choice, and stays.
pub(crate) fn recast<const D: usize>(tensor: Tensor<D>, to: FloatDType) -> Tensor<D> {
    let from = tensor.dtype();
    if from != to.into() && (from == DType::F32 || is_half(from)) { tensor.cast(to) } else { tensor }
}

pub(crate) fn widen<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    recast(tensor, FloatDType::F32)
}
