//! Layer norm, RMS norm and batch norm.

use fulmen_fused::{BatchNorm, Norm, Operands, operands};

use crate::hlo::{Fold, Value};

/// The normalized rows of `x`, and one over their deviations.
fn normalize(norm: Norm, x: Value) -> [Value; 2] {
    let x = x.widen().rows();
    let centered = if norm.is_centered { x - x.mean(1) } else { x };
    let scale = ((centered * centered).mean(1) + norm.epsilon).unary("rsqrt");
    [centered * scale, scale]
}

pub(super) fn norm(norm: Norm, inputs: Operands<Value>) -> Operands<Value> {
    operands!([Some(x), Some(weight), bias] = inputs);
    let scaled = normalize(norm, x)[0] * weight;
    vec![Some(bias.map_or(scaled, |bias| scaled + bias))]
}

pub(super) fn norm_backward(norm: Norm, inputs: Operands<Value>) -> Operands<Value> {
    operands!([Some(gradient), Some(x), Some(weight), _, _] = inputs);
    let (gradient, [normalized, scale]) = (gradient.widen().rows(), normalize(norm, x));
    let weighted = gradient * weight;
    let passed = weighted - normalized * (weighted * normalized).mean(1);
    let passed = if norm.is_centered { passed - weighted.mean(1) } else { passed };
    [passed * scale, (gradient * normalized).fold(Fold::Sum, [0]), gradient.fold(Fold::Sum, [0])]
        .map(Some)
        .into()
}

/// Each channel's sum, in a shape that broadcasts against `values`.
fn channel_sums(values: Value) -> Value {
    values.fold(Fold::Sum, (0..values.rank()).filter(|&axis| axis != 1))
}

fn per_channel<'f>(vector: Value<'f>, x: Value) -> Value<'f> {
    vector.regroup(0..1, &Vec::from_iter((0..x.rank()).map(|axis| if axis == 1 { x.shape()[1] } else { 1 })))
}

fn values_per_channel(x: Value) -> f64 {
    x.shape_with(1, 1).iter().product::<usize>() as f64
}

pub(super) fn batch_norm(norm: BatchNorm, inputs: Operands<Value>) -> Operands<Value> {
    operands!([Some(x), Some(weight), Some(bias), shortcut, mean, variance] = inputs);
    let (x, count) = (x.widen(), values_per_channel(x));
    let mean = mean.map_or_else(|| channel_sums(x) / count, |mean| per_channel(mean, x));
    let centered = x - mean;
    let variance =
        variance.map_or_else(|| channel_sums(centered * centered) / count, |it| per_channel(it, x));
    let y =
        centered * ((variance + norm.epsilon).unary("rsqrt") * per_channel(weight, x)) + per_channel(bias, x);
    let y = shortcut.map_or(y, |shortcut| y + shortcut);
    [if norm.has_relu { y.max(0.0) } else { y }, mean, variance].map(Some).into()
}

pub(super) fn batch_norm_backward(norm: BatchNorm, inputs: Operands<Value>) -> Operands<Value> {
    operands!(
        [
            Some(gradient),
            Some(x),
            Some(weight),
            _,
            _,
            given_mean,
            given_variance,
            y,
            own_mean,
            own_variance
        ] = inputs
    );
    let [mean, variance] = [own_mean.or(given_mean), own_variance.or(given_variance)]
        .map(|it| per_channel(it.expect("it is kept"), x));
    let gradient = y.map_or(gradient, |y| gradient.replace(y.compare("LE", 0.0), 0.0)).widen();
    let scale = (variance + norm.epsilon).unary("rsqrt");
    let normalized = (x.widen() - mean) * scale;
    let (of_weight, of_bias) = (channel_sums(gradient * normalized), channel_sums(gradient));
    let passed = match own_mean {
        Some(_) => gradient - (normalized * of_weight + of_bias) / values_per_channel(x),
        None => gradient,
    };
    [passed * (scale * per_channel(weight, x)), of_weight, of_bias, gradient].map(Some).into()
}
