//! A sum for each of many tensors: first of each block, and then of each tensor's blocks.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fulmen_fused::Operands;

use crate::flat::{Table, buckets};
use crate::launch::{BLOCK, Gpu, PER_UNIT, UNITS, buffer, cube_sum, cubes, in_block, units};

pub(crate) fn sums(gpu: &Gpu, inputs: Operands<CubeTensor>, of_squares: bool) -> CubeTensor {
    let sums = match inputs.iter().all(Option::is_some) {
        true => gpu.empty([inputs.len()], DType::F32),
        false => gpu.zeros([inputs.len()], DType::F32),
    };
    let (places, tensors): (Vec<_>, Vec<_>) =
        inputs.into_iter().enumerate().filter(|(_, it)| it.is_some()).unzip();
    for bucket in buckets(gpu, tensors.iter().flatten().map(|tensor| tensor.meta.num_elements())) {
        let joined = buffer(&bucket.join(gpu, tensors[bucket.members.clone()].to_vec(), DType::F32));
        let table = || bucket.table(gpu, places[bucket.members.clone()].iter().copied());
        let partial = gpu.empty([bucket.blocks], DType::F32);
        sum_blocks::launch(
            &gpu.client,
            cubes(bucket.blocks),
            units(),
            joined,
            table(),
            buffer(&partial),
            of_squares,
        );
        sum_tensors::launch(
            &gpu.client,
            cubes(bucket.members.len()),
            units(),
            buffer(&partial),
            table(),
            buffer(&sums),
        );
    }
    sums
}

#[cube(launch)]
fn sum_blocks(joined: &[f32], table: &Table, partial: &mut [f32], #[comptime] of_squares: bool) {
    if CUBE_POS >= table.blocks {
        terminate!();
    }
    let end = table.end(table.own_tensor());
    let mut sum = 0.0f32;
    #[unroll]
    for nth in 0..PER_UNIT {
        let index = in_block(CUBE_POS, nth);
        if index < end {
            let value = joined[index];
            sum += if of_squares { value * value } else { value };
        }
    }
    let sum = cube_sum(sum);
    if UNIT_POS == 0 {
        partial[CUBE_POS] = sum;
    }
}

#[cube(launch)]
fn sum_tensors(partial: &[f32], table: &Table, sums: &mut [f32]) {
    let tensor = CUBE_POS;
    if tensor >= table.tensors {
        terminate!();
    }
    let mut sum = 0.0f32;
    for block in
        range_stepped(table.first_block(tensor) + UNIT_POS as usize, table.end(tensor).div_ceil(BLOCK), UNITS)
    {
        sum += partial[block];
    }
    let sum = cube_sum(sum);
    if UNIT_POS == 0 {
        sums[table.number(tensor)] = sum;
    }
}
