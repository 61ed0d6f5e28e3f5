//! Linear maps, embeddings, activations and rotary embeddings.

use std::f64::consts::FRAC_2_PI;

use burn::tensor::DType;
use fulmen_fused::{Activation, Operands, operands, rotary_frequencies};
use fulmen_lazy::ir::TensorIr;

use crate::hlo::{Fold, Value, list};
use crate::lower::activations::{normal_cdf, slope_of_gelu};
use crate::lower::indexing;
use crate::lower::layers::embedding_gradient;

/// The factor of the cube in GELU's approximation.
const CUBIC: f64 = 0.044_715;

/// Of a matrix.
pub(super) fn affine<'f>(
    x: Value<'f>,
    weight: Value<'f>,
    bias: Option<Value<'f>>,
    is_transposed: bool,
) -> Value<'f> {
    let product = x.contract(1, weight, usize::from(is_transposed), 0);
    bias.map_or(product, |bias| product + bias)
}

/// The gradients of `x`, the weight and the bias. Each of the first two needs the other's value.
pub(super) fn affine_backward<'f>(
    gradient: Value<'f>,
    [x, weight]: [Option<Value<'f>>; 2],
    is_transposed: bool,
) -> Operands<Value<'f>> {
    let of_weight = |x: Value<'f>| {
        if is_transposed { gradient.contract(0, x, 0, 0) } else { x.contract(0, gradient, 0, 0) }
    };
    vec![
        weight.map(|weight| gradient.contract(1, weight, usize::from(!is_transposed), 0)),
        x.map(of_weight),
        Some(gradient.widen().fold(Fold::Sum, [0])),
    ]
}

pub(super) fn linear(
    [width, _]: [usize; 2],
    is_transposed: bool,
    inputs: Operands<Value>,
) -> Operands<Value> {
    operands!([Some(x), Some(weight), bias] = inputs);
    vec![Some(affine(rows_of(width, x), weight, bias, is_transposed))]
}

pub(super) fn linear_backward(
    widths: [usize; 2],
    is_transposed: bool,
    inputs: Operands<Value>,
) -> Operands<Value> {
    operands!([Some(gradient), x, weight, _, _] = inputs);
    affine_backward(rows_of(widths[1], gradient), [x.map(|x| rows_of(widths[0], x)), weight], is_transposed)
}

fn rows_of(width: usize, value: Value) -> Value {
    value.reshape(&[value.shape().iter().product::<usize>() / width, width])
}

pub(super) fn embedding(inputs: Operands<Value>) -> Operands<Value> {
    operands!([Some(table), Some(tokens)] = inputs);
    vec![Some(indexing::select(table, 0, tokens))]
}

pub(super) fn embedding_backward<'f>(
    padding: i64,
    inputs: Operands<Value<'f>>,
    outputs: &[Option<&TensorIr>],
) -> Operands<Value<'f>> {
    operands!([Some(gradient), _, Some(tokens), _] = inputs);
    operands!([Some(table)] = outputs);
    let sums = embedding_gradient(tokens, gradient, &table.shape);
    vec![Some(sums.replace(sums.function.iota(&table.shape, 0).compare("EQ", padding as f64), 0.0))]
}

/// Each activation is `x` times this.
fn gate(kind: Activation, x: Value) -> Value {
    match kind {
        Activation::Gelu => normal_cdf(x),
        Activation::GeluTanh => ((x * (x * x * CUBIC + 1.0) * FRAC_2_PI.sqrt()).unary("tanh") + 1.0) * 0.5,
        Activation::SwiGlu => x.unary("logistic"),
    }
}

pub(super) fn activation(kind: Activation, inputs: Operands<Value>) -> Operands<Value> {
    operands!([Some(x), up] = inputs);
    let activated = x.widen() * gate(kind, x.widen());
    vec![Some(up.map_or(activated, |up| activated * up))]
}

pub(super) fn activation_backward(kind: Activation, inputs: Operands<Value>) -> Operands<Value> {
    operands!([Some(gradient), Some(x), up, _] = inputs);
    let (gradient, x) = (gradient.widen(), x.widen());
    let gate = gate(kind, x);
    let logistic_slope = x * gate * (-gate + 1.0);
    let slope = match kind {
        Activation::Gelu => slope_of_gelu(x),
        Activation::GeluTanh => {
            gate + logistic_slope * (x * x * (3.0 * CUBIC) + 1.0) * (2.0 * FRAC_2_PI.sqrt())
        }
        Activation::SwiGlu => gate + logistic_slope,
    };
    vec![Some(up.map_or(gradient, |up| gradient * up) * slope), Some(gradient * x * gate)]
}

/// The gradient turns in the other `direction`.
pub(super) fn rotary(theta: f64, x: Option<Value>, direction: f64) -> Operands<Value> {
    let x = x.expect("it is the first operand").widen();
    let (function, length, half) = (x.function, x.shape()[1], x.shape()[3] / 2);
    let bits = rotary_frequencies(theta, 2 * half).into_iter().map(|it| format!("0x{:08X}", it.to_bits()));
    let frequencies = function.constant(&format!("[{}]", list(bits)), &[half], DType::F32);
    let angles = function.iota(&[length, 1, half], 0).cast(DType::F32) * frequencies;
    let (cos, sin) = (angles.unary("cosine"), angles.unary("sine") * direction);
    let (first, second) = (x.narrow(3, 0, half), x.narrow(3, half, half));
    vec![Some(Value::concatenate(&[first * cos - second * sin, second * cos + first * sin], 3))]
}
