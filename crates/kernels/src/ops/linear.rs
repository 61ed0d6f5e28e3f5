//! Linear maps.

use burn::tensor::{DType, Tensor, module};
use fulmen_autodiff::internal::{erase, record_unary, regather, typed};
use fulmen_fused::{Layer, Spec};

use super::weight::Adapter;
use super::{Factor, Weight, convert, sums_in_f16};
use crate::fused::Fused;
use crate::{cpu, graph};

/// `x · weight + bias` over the last axis of `x`.
///
/// With a LoRA adapter it is `x · base + scale · (x · a) · b + bias`. A quantized base is dequantized for each
/// product, and on the CPU only the quantized tensor is kept for the backward pass.
#[track_caller]
pub fn linear<const D: usize>(x: Tensor<D>, weight: impl Into<Weight>, bias: Option<Tensor<1>>) -> Tensor<D> {
    let weight = weight.into();
    weight.check("linear", &x.dims(), bias.as_ref());
    let Some(adapter) = weight.adapter else { return product(x, weight.base, bias) };
    let (hidden, up) = low_rank_factors(x.clone(), adapter);
    product(x, weight.base, bias) + product(hidden, up, None)
}

/// The two factors of what the adapter adds to the output.
pub(super) fn low_rank_factors<const D: usize>(x: Tensor<D>, adapter: Adapter) -> (Tensor<D>, Factor) {
    let up = adapter.up.convert(x.dtype());
    (product(x, adapter.down, None) * adapter.scale, up)
}

fn product<const D: usize>(x: Tensor<D>, weight: Factor, bias: Option<Tensor<1>>) -> Tensor<D> {
    let bias = bias.map(|bias| convert(bias, x.dtype()));
    let with_bias = |product| bias.iter().fold(product, |sum, bias| sum + bias.clone().unsqueeze());
    if weight.is_quantized() && x.is_tracked() && graph::is_on_flex(&x) {
        let quantized = weight.stored.clone().without_autodiff();
        return with_bias(frozen_product(x, weight, || quantized));
    }
    let weight = weight.convert(x.dtype());
    if let Some(output) = cpu::linear(&x, &weight, bias.as_ref()) {
        return output;
    }
    let mut shape = x.dims();
    shape[D - 1] = weight.dims()[1];
    if let Some(output) = fused_product(&x, &weight, bias.as_ref(), shape) {
        return output;
    }
    match regather(&weight.stored).filter(|it| it.is_frozen && x.is_tracked()) {
        Some(gathered) => with_bias(frozen_product(x, weight, move || typed(gathered.source.read()))),
        None => portable(x, weight.into_tensor(), bias),
    }
}

/// `x` may have any shape that holds its rows, and so may the result. That saves a lazy device two operations.
pub(crate) fn fused_product<const D: usize, const E: usize>(
    x: &Tensor<D>,
    weight: &Factor,
    bias: Option<&Tensor<1>>,
    shape: [usize; E],
) -> Option<Tensor<E>> {
    let layer = Layer::Linear { widths: weight.dims(), is_transposed: weight.is_transposed };
    let fused = Fused::find(layer, x, &[weight.stored.shape()])?;
    let inputs = [Some(erase(x.clone())), Some(erase(weight.stored.clone())), bias.cloned()];
    Some(fused.apply(inputs, Spec::new(shape, x.dtype()), []).0)
}

/// It flattens `x`, because with batch axes burn may compute a whole weight gradient for each item.
fn portable<const D: usize>(x: Tensor<D>, weight: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<D> {
    if sums_in_f16(&x) {
        let bias = bias.map(|bias| bias.cast(DType::F32));
        return portable(x.cast(DType::F32), weight.cast(DType::F32), bias).cast(DType::F16);
    }
    let (mut shape, [inputs, outputs]) = (x.dims(), weight.dims());
    let rows: usize = shape[..D - 1].iter().product();
    // `reshape` takes a 0 to mean "unchanged", so it cannot flatten an empty batch.
    if D == 2 || rows == 0 {
        return module::linear(x, weight, bias);
    }
    shape[D - 1] = outputs;
    module::linear(x.reshape([rows, inputs]), weight, bias).reshape(shape)
}

/// A product with a frozen weight that the backward pass gets `again`, in place of keeping the form that it used.
fn frozen_product<const D: usize>(
    x: Tensor<D>,
    weight: Factor,
    again: impl FnOnce() -> Tensor<2> + Send + 'static,
) -> Tensor<D> {
    let (is_transposed, stored) = (weight.is_transposed, weight.stored.without_autodiff());
    let output = product(x.clone().without_autodiff(), Factor { stored, is_transposed }, None);
    record_unary(x, output, move |gradient| {
        product(gradient, Factor { stored: again(), is_transposed: !is_transposed }, None)
    })
}
