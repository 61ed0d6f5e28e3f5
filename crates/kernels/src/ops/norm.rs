//! Normalization over the last axis.

use burn::tensor::{Tensor, module};
use fulmen_autodiff::internal::erase;
use fulmen_fused::Layer;

use super::{accumulator, check_bias, convert};
use crate::cpu::{self, Norm};
use crate::fused::Fused;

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
    if let Some(fused) = find_fused(&x, true, epsilon) {
        return apply_fused(fused, x, weight, bias);
    }
    let (dtype, wide) = (x.dtype(), accumulator(x.dtype()));
    let (weight, bias) = (convert(weight, wide), bias.map(|bias| convert(bias, wide)));
    cpu::norm(&x, &weight, bias.as_ref(), Norm { is_centered: true, epsilon: epsilon as f32 })
        .unwrap_or_else(|| module::layer_norm(x.cast(wide), weight, bias, epsilon).cast(dtype))
}

/// `x / sqrt(mean(x²) + epsilon) · weight` over the last axis.
#[track_caller]
pub fn rms_norm<const D: usize>(x: Tensor<D>, weight: Tensor<1>, epsilon: f64) -> Tensor<D> {
    check("rms_norm", &x.dims(), &weight);
    if let Some(fused) = find_fused(&x, false, epsilon) {
        return apply_fused(fused, x, weight, None);
    }
    let (dtype, wide) = (x.dtype(), accumulator(x.dtype()));
    let weight = convert(weight, wide);
    cpu::norm(&x, &weight, None, Norm { is_centered: false, epsilon: epsilon as f32 }).unwrap_or_else(|| {
        let x = x.cast(wide);
        let root = (x.clone().square().mean_dim(D - 1) + epsilon).sqrt();
        (x / root * weight.unsqueeze()).cast(dtype)
    })
}

fn find_fused<const D: usize>(x: &Tensor<D>, is_centered: bool, epsilon: f64) -> Option<Fused> {
    Fused::find(Layer::Norm(fulmen_fused::Norm { is_centered, epsilon }), x, &[])
}

fn apply_fused<const D: usize>(
    fused: Fused,
    x: Tensor<D>,
    weight: Tensor<1>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    // Parameters that all have the type of `x` need no cast.
    let is_alike = [&weight].into_iter().chain(&bias).all(|parameter| parameter.dtype() == x.dtype());
    let dtype = if is_alike { x.dtype() } else { accumulator(x.dtype()) };
    fused.map([Some(erase(x)), Some(convert(weight, dtype)), bias.map(|bias| convert(bias, dtype))])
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
