//! GELU and SwiGLU.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fulmen_fused::{Activation, Operands, operands};

use crate::launch::{BLOCK, Gpu, PER_UNIT, buffer, cubes, dense, element, in_block, units};

/// The normal density at 0.
const PEAK: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;
/// With `tanh(u) = 2 · sigmoid(2u) - 1`, GELU's approximation is `x · sigmoid(LINEAR · x + CUBIC · x³)`.
const LINEAR: f32 = 4.0 * PEAK;
const CUBIC: f32 = LINEAR * 0.044_715;

pub(crate) fn forward(gpu: &Gpu, kind: Activation, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    operands!([Some(x), up] = inputs);
    let (x, up) = (dense(x), up.map(dense));
    let (y, count) = (gpu.empty_like(&x), x.meta.num_elements());
    activate::launch(
        &gpu.client,
        cubes(count.div_ceil(BLOCK)),
        units(),
        buffer(&x),
        gpu.optional(up.as_ref()),
        buffer(&y),
        count,
        kind,
        element(&x),
    );
    vec![Some(y)]
}

pub(crate) fn backward(gpu: &Gpu, kind: Activation, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    operands!([Some(gradient), Some(x), up, _] = inputs);
    let (gradient, x, up) = (dense(gradient), dense(x), up.map(dense));
    let (of_x, of_up) = (gpu.empty_like(&x), up.as_ref().map(|up| gpu.empty_like(up)));
    let count = x.meta.num_elements();
    activate_backward::launch(
        &gpu.client,
        cubes(count.div_ceil(BLOCK)),
        units(),
        buffer(&gradient),
        buffer(&x),
        gpu.optional(up.as_ref()),
        buffer(&of_x),
        gpu.optional(of_up.as_ref()),
        count,
        kind,
        element(&x),
    );
    vec![Some(of_x), of_up]
}

#[cube(launch)]
fn activate<E: Float>(
    x: &[E],
    up: &[E],
    y: &mut [E],
    count: usize,
    #[comptime] kind: Activation,
    #[define(E)] _element: ElemType,
) {
    #[unroll]
    for nth in 0..PER_UNIT {
        let index = in_block(CUBE_POS, nth);
        if index < count {
            let x = f32::cast_from(x[index]);
            let mut value = x * gate(x, kind);
            if comptime![kind == Activation::SwiGlu] {
                value *= f32::cast_from(up[index]);
            }
            y[index] = E::cast_from(value);
        }
    }
}

#[cube(launch)]
fn activate_backward<E: Float>(
    gradient: &[E],
    x: &[E],
    up: &[E],
    of_x: &mut [E],
    of_up: &mut [E],
    count: usize,
    #[comptime] kind: Activation,
    #[define(E)] _element: ElemType,
) {
    #[unroll]
    for nth in 0..PER_UNIT {
        let index = in_block(CUBE_POS, nth);
        if index < count {
            let (x, mut gradient) = (f32::cast_from(x[index]), f32::cast_from(gradient[index]));
            let gate = gate(x, kind);
            if comptime![kind == Activation::SwiGlu] {
                of_up[index] = E::cast_from(gradient * x * gate);
                gradient *= f32::cast_from(up[index]);
            }
            of_x[index] = E::cast_from(gradient * (gate + x * slope_of_gate(x, gate, kind)));
        }
    }
}

/// Each activation is `x` times this.
#[cube]
fn gate(x: f32, #[comptime] kind: Activation) -> f32 {
    match kind {
        Activation::Gelu => (Erf::erf(x * FRAC_1_SQRT_2) + 1.0) * 0.5,
        Activation::GeluTanh => sigmoid(x * (x * x * CUBIC + LINEAR)),
        Activation::SwiGlu => sigmoid(x),
    }
}

#[cube]
fn slope_of_gate(x: f32, gate: f32, #[comptime] kind: Activation) -> f32 {
    match kind {
        Activation::Gelu => (-(x * x * 0.5)).exp() * PEAK,
        Activation::GeluTanh => gate * (1.0 - gate) * (x * x * 3.0 * CUBIC + LINEAR),
        Activation::SwiGlu => gate * (1.0 - gate),
    }
}

/// It takes no exponential that could overflow, since a shader may assume that there is no infinity.
#[cube]
fn sigmoid(x: f32) -> f32 {
    let small = (-x.abs()).exp();
    select(x < 0.0, small, 1.0) / (small + 1.0)
}
