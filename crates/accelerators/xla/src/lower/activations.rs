//! Activation functions and their derivatives.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use fulmen_lazy::ir::ActivationOperationIr as Op;

use super::{Lowered, Scope};
use crate::hlo::{Fold, Value};

impl<'f> Scope<'f> {
    pub(super) fn activation(&self, op: &Op) -> Lowered<'f> {
        let wide = |tensor| self.wide(tensor);
        let leaky = |x: Value<'f>, slope| x.replace(x.compare("LT", 0.0), x * slope);
        // The backward operations take a forward value on the left, and the gradient on the right.
        Some(vec![match op {
            Op::Relu(op) => wide(&op.input).max(0.0),
            Op::ReluBackward(op) => wide(&op.rhs).replace(wide(&op.lhs).compare("LE", 0.0), 0.0),
            Op::LeakyRelu(op) => leaky(wide(&op.lhs), self.scalar(op.rhs)),
            Op::PRelu(op) => leaky(wide(&op.lhs), wide(&op.rhs)),
            Op::Gelu(op) => wide(&op.input) * normal_cdf(wide(&op.input)),
            Op::GeluBackward(op) => wide(&op.rhs) * slope_of_gelu(wide(&op.lhs)),
            Op::Sigmoid(op) => wide(&op.input).unary("logistic"),
            Op::SigmoidBackward(op) => wide(&op.rhs) * wide(&op.lhs) * (-wide(&op.lhs) + 1.0),
            Op::HardSigmoid(op) => {
                (wide(&op.tensor) * self.scalar(op.alpha) + self.scalar(op.beta)).max(0.0).min(1.0)
            }
            Op::LogSigmoid(op) => {
                wide(&op.input).min(0.0) - (-wide(&op.input).abs()).exp().unary("log_plus_one")
            }
            Op::LogSigmoidBackward(op) => wide(&op.rhs) * (-wide(&op.lhs)).unary("logistic"),
            Op::Softmax(op) => softmax(wide(&op.input), op.axis),
            Op::Softmin(op) => softmax(-wide(&op.input), op.axis),
            Op::LogSoftmax(op) => log_softmax(wide(&op.input), op.axis),
        }])
    }
}

pub(super) fn slope_of_gelu(x: Value) -> Value {
    normal_cdf(x) + x * (x * x * -0.5).exp() / TAU.sqrt()
}

pub(super) fn normal_cdf(x: Value) -> Value {
    ((x * FRAC_1_SQRT_2).chlo("erf") + 1.0) * 0.5
}

fn below_max(x: Value, axis: usize) -> Value {
    x - x.fold(Fold::Max, [axis])
}

pub(super) fn softmax(x: Value, axis: usize) -> Value {
    let weights = below_max(x, axis).exp();
    weights / weights.fold(Fold::Sum, [axis])
}

pub(super) fn log_softmax(x: Value, axis: usize) -> Value {
    let shifted = below_max(x, axis);
    shifted - shifted.exp().fold(Fold::Sum, [axis]).unary("log")
}
