//! Activation functions.

use std::f64::consts::FRAC_1_SQRT_2;

use burn::tensor::{Tensor, activation};
use fulmen_autodiff::internal::erase;
use fulmen_fused::{Activation, Layer};

use super::accumulator;
use crate::cpu;
use crate::fused::Fused;
use crate::graph::is_on_flex;

/// `max(x, 0)`. After a convolution, its backward pass is several times as fast as that of burn's.
pub fn relu<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    cpu::relu(&x).unwrap_or_else(|| activation::relu(x))
}

/// GELU in its exact form, `x · Φ(x)`.
pub fn gelu<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if is_on_flex(&x) {
        return cpu::gelu(&x).unwrap_or_else(|| activation::gelu(x));
    }
    if let Some(fused) = Fused::find(Layer::Activation(Activation::Gelu), &x, &[]) {
        return fused.map([Some(erase(x)), None]);
    }
    // On a GPU, burn's `gelu` has the gradient of the approximation by `tanh`.
    let dtype = x.dtype();
    let x = x.cast(accumulator(dtype));
    (x.clone() * ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5).cast(dtype)
}

/// GELU's approximation by `tanh`, as GPT-2 uses it.
#[doc(alias = "gelu_new")]
pub fn gelu_tanh<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    if let Some(fused) = Fused::find(Layer::Activation(Activation::GeluTanh), &x, &[]) {
        return fused.map([Some(erase(x)), None]);
    }
    let dtype = x.dtype();
    // The cube overflows f16.
    cpu::gelu_tanh(&x).unwrap_or_else(|| activation::gelu_approximate(x.cast(accumulator(dtype))).cast(dtype))
}

/// `silu(gate) · up`, of two tensors of one shape.
#[track_caller]
pub fn swiglu<const D: usize>(gate: Tensor<D>, up: Tensor<D>) -> Tensor<D> {
    let (shape, other) = (gate.dims(), up.dims());
    assert!(shape == other, "swiglu: gate and up must have one shape, not {shape:?} and {other:?}");
    let up = up.cast(gate.dtype());
    if let Some(fused) = Fused::find(Layer::Activation(Activation::SwiGlu), &gate, &[]) {
        return fused.map([gate, up].map(|input| Some(erase(input))));
    }
    cpu::swiglu(&gate, &up).unwrap_or_else(|| activation::silu(gate) * up)
}
