//! Rotary position embeddings.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fulmen_fused::{Operands, operands, rotary_frequencies};

use crate::launch::{BLOCK, Gpu, PER_UNIT, buffer, cubes, dense, element, in_block, units};

pub(crate) fn forward(gpu: &Gpu, theta: f64, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    operands!([Some(x)] = inputs);
    turn(gpu, theta, dense(x), 1.0)
}

pub(crate) fn backward(gpu: &Gpu, theta: f64, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    operands!([Some(gradient), _, _] = inputs);
    turn(gpu, theta, dense(gradient), -1.0)
}

fn turn(gpu: &Gpu, theta: f64, x: CubeTensor, direction: f32) -> Operands<CubeTensor> {
    let ([_, length, heads, size], y, pairs) =
        (x.meta.shape().dims(), gpu.empty_like(&x), x.meta.num_elements() / 2);
    let frequencies = Vec::from_iter(rotary_frequencies(theta, size).into_iter().map(|it| it * direction));
    rotate::launch(
        &gpu.client,
        cubes(pairs.div_ceil(BLOCK)),
        units(),
        buffer(&x),
        gpu.upload(&frequencies, DType::F32),
        buffer(&y),
        pairs,
        length,
        heads,
        size / 2,
        element(&x),
    );
    vec![Some(y)]
}

#[cube(launch)]
fn rotate<E: Float>(
    x: &[E],
    frequencies: &[f32],
    y: &mut [E],
    pairs: usize,
    length: usize,
    heads: usize,
    #[comptime] half: usize,
    #[define(E)] _element: ElemType,
) {
    #[unroll]
    for nth in 0..PER_UNIT {
        let pair = in_block(CUBE_POS, nth);
        if pair < pairs {
            let (row, feature) = (pair / half, pair % half);
            let angle = f32::cast_from(row / heads % length) * frequencies[feature];
            let (cos, sin, index) = (angle.cos(), angle.sin(), pair + row * half);
            let (first, second) = (f32::cast_from(x[index]), f32::cast_from(x[index + half]));
            y[index] = E::cast_from(first * cos - second * sin);
            y[index + half] = E::cast_from(second * cos + first * sin);
        }
    }
}
