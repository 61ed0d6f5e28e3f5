//! Normalization over the last axis.

use burn::tensor::{Tensor, module};

use super::{accumulator, check_bias, convert};
use crate::cpu::{self, Norm};

/// `(x - mean) / sqrt(variance + epsilon) · weight + bias` over the last axis, with the biased variance.
#[track_caller]
pub fn layer_norm<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<1>,
    bias: Option<Tensor<1>>,
    epsilon: f64,
) -> Tensor<D> {
    let width = check("layer_norm", &x.dims(), &weight);
    check_bias("layer_norm", bias.as_ref(), width, &[width]);
    let (dtype, wide) = (x.dtype(), accumulator(x.dtype()));
    let (weight, bias) = (convert(weight, wide), bias.map(|bias| convert(bias, wide)));
    cpu::norm(&x, &weight, bias.as_ref(), Norm { is_centered: true, epsilon: epsilon as f32 })
        .unwrap_or_else(|| module::layer_norm(x.cast(wide), weight, bias, epsilon).cast(dtype))
}

/// `x / sqrt(mean(x²) + epsilon) · weight` over the last axis.
#[track_caller]
pub fn rms_norm<const D: usize>(x: Tensor<D>, weight: Tensor<1>, epsilon: f64) -> Tensor<D> {
    check("rms_norm", &x.dims(), &weight);
    let (dtype, wide) = (x.dtype(), accumulator(x.dtype()));
    let weight = convert(weight, wide);
    cpu::norm(&x, &weight, None, Norm { is_centered: false, epsilon: epsilon as f32 }).unwrap_or_else(|| {
        let x = x.cast(wide);
        let root = (x.clone().square().mean_dim(D - 1) + epsilon).sqrt();
        (x / root * weight.unsqueeze()).cast(dtype)
    })
}

/// Returns the length of the last axis.
#[track_caller]
fn check(op: &str, x: &[usize], weight: &Tensor<1>) -> usize {
    let [width] = weight.dims();
    assert!(
        x.last() == Some(&width),
        "{op}: an input of shape {x:?} does not fit a weight of shape [{width}]"
    );
    width
}
