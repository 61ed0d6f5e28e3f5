//! Linear maps.

use burn::tensor::{Tensor, module};

use super::weight::Adapter;
use super::{Factor, Weight, convert};
use crate::{cpu, graph};

/// `x · weight + bias` over the last axis of `x`.
///
/// With a LoRA adapter it is `x · base + scale · (x · a) · b + bias`. A quantized base is dequantized for each
/// product, and on the CPU only the quantized tensor is kept for the backward pass.
#[track_caller]
pub fn linear<const D: usize>(x: Tensor<D>, weight: impl Into<Weight>, bias: Option<Tensor<1>>) -> Tensor<D> {
    let (weight, mut shape) = (weight.into(), x.dims());
    let outputs = weight.check("linear", &shape, bias.as_ref());
    let rows: usize = shape[..D - 1].iter().product();
    if rows == 0 && D > 2 {
        // `reshape` takes a 0 to mean "unchanged", so this input cannot be flattened. An adapter has nothing to add to.
        let dtype = x.dtype();
        return module::linear(
            x,
            weight.base.convert(dtype).into_tensor(),
            bias.map(|bias| convert(bias, dtype)),
        );
    }
    // With batch axes, burn may compute a whole weight gradient for each item.
    let rows = x.reshape([rows, shape[D - 1]]);
    shape[D - 1] = outputs;
    of_rows(rows, weight, bias).reshape(shape)
}

pub(super) fn of_rows(x: Tensor<2>, weight: Weight, bias: Option<Tensor<1>>) -> Tensor<2> {
    let Some(adapter) = weight.adapter else { return product(x, weight.base, bias) };
    let (hidden, up) = low_rank_factors(x.clone(), adapter);
    product(x, weight.base, bias) + product(hidden, up, None)
}

/// The two factors of what the adapter adds to the output.
pub(super) fn low_rank_factors(x: Tensor<2>, adapter: Adapter) -> (Tensor<2>, Factor) {
    let up = adapter.up.convert(x.dtype());
    (product(x, adapter.down, None) * adapter.scale, up)
}

fn product(x: Tensor<2>, weight: Factor, bias: Option<Tensor<1>>) -> Tensor<2> {
    let bias = bias.map(|bias| convert(bias, x.dtype()));
    if weight.is_quantized() && x.is_tracked() && graph::is_on_flex(&x) {
        return bias.into_iter().fold(quantized_product(x, weight), |sum, bias| sum + bias.unsqueeze());
    }
    let weight = weight.convert(x.dtype());
    cpu::linear(&x, &weight, bias.as_ref()).unwrap_or_else(|| module::linear(x, weight.into_tensor(), bias))
}

/// The backward pass dequantizes again, since keeping the result would undo what quantizing saves.
fn quantized_product(x: Tensor<2>, weight: Factor) -> Tensor<2> {
    let weight = Factor { stored: weight.stored.without_autodiff(), ..weight };
    let output = product(x.clone().without_autodiff(), weight.clone(), None);
    graph::record_unary(x, output, move |gradient| product(gradient, weight.transposed(), None))
}
