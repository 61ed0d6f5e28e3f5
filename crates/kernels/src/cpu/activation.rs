//! Activation functions.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use burn::tensor::Tensor;

use super::elementwise::combine;
use crate::graph::{Input, record};
use crate::values::Values;
use crate::vector::{exp, polynomial};

/// It keeps its output for the backward pass, since the next layer usually keeps that too.
pub(crate) fn relu<const D: usize>(x: &Tensor<D>) -> Option<Tensor<D>> {
    let (input, shape) = (Input::new(x)?, x.dims());
    // Unlike `max`, this keeps a NaN.
    let output = combine(
        [&input.values_in(input.order())],
        #[inline(always)]
        |[x]| if x <= 0.0 { 0.0 } else { x },
    );
    Some(record([input], (output.clone(), shape), move |gradient| [Some(relu_backward(&gradient, &output))]))
}

pub(super) fn relu_backward(gradient: &Values, output: &Values) -> Values {
    combine(
        [gradient, output],
        #[inline(always)]
        |[gradient, output]| if output <= 0.0 { 0.0 } else { gradient },
    )
}

pub(crate) fn gelu<const D: usize>(x: &Tensor<D>) -> Option<Tensor<D>> {
    activate(
        x,
        #[inline(always)]
        |x| {
            let Normal { below, density } = Normal::at(x);
            (x * below, x.mul_add(density, below))
        },
    )
}

/// `(1 + tanh(u)) / 2` is the sigmoid of `2u`.
pub(crate) fn gelu_tanh<const D: usize>(x: &Tensor<D>) -> Option<Tensor<D>> {
    const LINEAR: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f32 = 0.044_715 * LINEAR;
    activate(
        x,
        #[inline(always)]
        |x| {
            let (value, slope) = sigmoid(x * (x * x).mul_add(CUBIC, LINEAR));
            (x * value, (x * slope).mul_add((x * x).mul_add(3.0 * CUBIC, LINEAR), value))
        },
    )
}

pub(crate) fn swiglu<const D: usize>(gate: &Tensor<D>, up: &Tensor<D>) -> Option<Tensor<D>> {
    let (inputs, shape) = ([Input::new(gate)?, Input::new(up)?], gate.dims());
    let [gate, up] = inputs.each_ref().map(|input| input.values_in(inputs[0].order()));
    let [wants_gate, wants_up] = inputs.each_ref().map(|input| input.wants_gradient);
    let output = times_silu(&up, &gate);
    let up = wants_gate.then_some(up);
    Some(record(inputs, (output, shape), move |gradient| {
        let for_up = wants_up.then(|| times_silu(&gradient, &gate));
        let for_gate = up.map(|up| {
            combine(
                [&gradient, &gate, &up],
                #[inline(always)]
                |[gradient, gate, up]| {
                    let (value, slope) = sigmoid(gate);
                    gradient * (gate.mul_add(slope, value) * up)
                },
            )
        });
        [for_gate, for_up]
    }))
}

fn times_silu(factors: &Values, gate: &Values) -> Values {
    combine(
        [factors, gate],
        #[inline(always)]
        |[factor, gate]| gate * sigmoid(gate).0 * factor,
    )
}

/// `function` gives its value and its derivative. It is inlined, so each pass computes only the one that it uses.
fn activate<const D: usize>(
    x: &Tensor<D>,
    function: impl Fn(f32) -> (f32, f32) + Send + Sync + 'static,
) -> Option<Tensor<D>> {
    let (input, shape) = (Input::new(x)?, x.dims());
    let x = input.values_in(input.order());
    let output = combine(
        [&x],
        #[inline(always)]
        |[x]| function(x).0,
    );
    Some(record([input], (output, shape), move |gradient| {
        [Some(combine(
            [&gradient, &x],
            #[inline(always)]
            |[gradient, x]| gradient * function(x).1,
        ))]
    }))
}

/// Its value and its derivative.
#[inline(always)]
fn sigmoid(x: f32) -> (f32, f32) {
    let decay = exp(-x.abs());
    let upper = 1.0 / (1.0 + decay);
    let lower = decay * upper;
    (if x < 0.0 { lower } else { upper }, lower * upper)
}

/// The standard normal distribution at a point.
struct Normal {
    below: f32,
    density: f32,
}

impl Normal {
    /// By formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 and shares its exponential with the density.
    #[inline(always)]
    fn at(x: f32) -> Self {
        const COEFFICIENTS: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
        let t = 1.0 / x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0);
        let bell = exp(-0.5 * x * x);
        let tail = 0.5 * t * polynomial(t, COEFFICIENTS) * bell;
        let density = bell * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
        Self { below: if x < 0.0 { tail } else { 1.0 - tail }, density }
    }
}
