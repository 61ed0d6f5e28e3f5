//! Dropout, and its mask for attention.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fulmen_fused::dropout::{COLUMN_STEP, MIX, SEED_RANGE, threshold};
use fulmen_fused::{Operands, operands};

use crate::launch::{BLOCK, Gpu, PER_UNIT, buffer, cubes, dense, element, in_block, units};

#[derive(CubeType, CubeLaunch)]
pub(crate) struct Mask {
    seed: Box<[f32]>,
    threshold: u32,
    /// It multiplies what is kept.
    gain: f32,
}

impl MaskLaunch {
    pub(crate) fn of(gpu: &Gpu, seed: Option<&CubeTensor>, probability: f64) -> Self {
        Self::new(gpu.optional(seed), threshold(probability), (1.0 - probability).recip() as f32)
    }
}

#[cube]
impl Mask {
    /// What the element is multiplied by.
    pub(crate) fn at(&self, row: usize, column: usize) -> f32 {
        let (first, second) =
            (u32::cast_from(self.seed[0] * SEED_RANGE), u32::cast_from(self.seed[1] * SEED_RANGE));
        let hash = mix(mix(row as u32 ^ mix(first)) + second + column as u32 * COLUMN_STEP);
        select(hash >= self.threshold, self.gain, 0.0)
    }
}

#[cube]
fn mix(bits: u32) -> u32 {
    let mut bits = bits;
    #[unroll]
    #[allow(clippy::needless_range_loop, reason = "a kernel has no iterators")]
    for round in 0..comptime![MIX.len()] {
        bits = (bits ^ (bits >> comptime![MIX[round].0])) * comptime![MIX[round].1];
    }
    bits
}

pub(crate) fn forward(gpu: &Gpu, probability: f64, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    operands!([Some(x), Some(seed)] = inputs);
    apply(gpu, probability, dense(x), &seed)
}

pub(crate) fn backward(gpu: &Gpu, probability: f64, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    operands!([Some(gradient), _, Some(seed), _] = inputs);
    apply(gpu, probability, dense(gradient), &seed)
}

fn apply(gpu: &Gpu, probability: f64, x: CubeTensor, seed: &CubeTensor) -> Operands<CubeTensor> {
    let (y, count, mask) =
        (gpu.empty_like(&x), x.meta.num_elements(), MaskLaunch::of(gpu, Some(seed), probability));
    let cubes = cubes(count.div_ceil(BLOCK));
    drop_out::launch(&gpu.client, cubes, units(), buffer(&x), buffer(&y), mask, count, element(&x));
    vec![Some(y)]
}

#[cube(launch)]
fn drop_out<E: Float>(x: &[E], y: &mut [E], mask: &Mask, count: usize, #[define(E)] _element: ElemType) {
    #[unroll]
    for nth in 0..PER_UNIT {
        let index = in_block(CUBE_POS, nth);
        if index < count {
            y[index] = E::cast_from(f32::cast_from(x[index]) * mask.at(index, 0usize));
        }
    }
}
