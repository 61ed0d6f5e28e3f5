//! Layer norm and RMS norm, with a cube for each row.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use fulmen_fused::{Norm, Operands, operands};

use crate::columns::{ColumnSums, Partial};
use crate::launch::{Gpu, UNITS, buffer, cube_sum, cubes, dense, element, units};

#[derive(CubeType, CubeLaunch)]
struct Rows {
    count: usize,
    width: usize,
    epsilon: f32,
    #[cube(comptime)]
    is_centered: bool,
}

fn rows_of(x: &CubeTensor, weight: &CubeTensor, norm: Norm) -> (usize, RowsLaunch) {
    let width = weight.meta.num_elements();
    let count = x.meta.num_elements() / width;
    (count, RowsLaunch::new(count, width, norm.epsilon as f32, norm.is_centered))
}

pub(crate) fn forward(gpu: &Gpu, norm: Norm, inputs: Operands<CubeTensor>) -> Operands<CubeTensor> {
    operands!([Some(x), Some(weight), bias] = inputs);
    let (x, weight, bias) = (dense(x), dense(weight), bias.map(dense));
    let (y, (count, rows)) = (gpu.empty_like(&x), rows_of(&x, &weight, norm));
    normalize::launch(
        &gpu.client,
        cubes(count),
        units(),
        buffer(&x),
        buffer(&weight),
        gpu.optional(bias.as_ref()),
        buffer(&y),
        rows,
        bias.is_some(),
        [&x, &weight].map(element),
    );
    vec![Some(y)]
}

pub(crate) fn backward(
    gpu: &Gpu,
    norm: Norm,
    inputs: Operands<CubeTensor>,
    wanted: &[bool],
) -> Operands<CubeTensor> {
    operands!([Some(gradient), Some(x), Some(weight), _, _] = inputs);
    let [gradient, x, weight] = [gradient, x, weight].map(dense);
    let (of_x, (count, rows)) = (gpu.empty_like(&x), rows_of(&x, &weight, norm));
    let statistics = gpu.empty([2 * count], DType::F32);
    normalize_backward::launch(
        &gpu.client,
        cubes(count),
        units(),
        buffer(&gradient),
        buffer(&x),
        buffer(&weight),
        buffer(&of_x),
        buffer(&statistics),
        rows,
        [&x, &weight].map(element),
    );
    if !wanted[1..].contains(&true) {
        return vec![Some(of_x)];
    }
    let sums = ColumnSums::new(gpu, count, weight.meta.num_elements());
    let [gradient, statistics] = [&gradient, &statistics].map(buffer);
    let (client, partial) = (&gpu.client, sums.partial());
    sum_for_parameters::launch(
        client,
        sums.cubes(),
        units(),
        gradient,
        buffer(&x),
        statistics,
        partial,
        element(&x),
    );
    let [of_weight, of_bias] = sums.finish(gpu, weight.dtype);
    vec![Some(of_x), Some(of_weight), Some(of_bias)]
}

/// The mean of the cube's row, and one over its deviation.
#[cube]
fn statistics_of<E: Float>(x: &[E], rows: &Rows) -> (f32, f32) {
    let (start, width) = (CUBE_POS * rows.width, f32::cast_from(rows.width));
    let mut mean = 0.0f32;
    let mut squares = 0.0f32;
    if rows.is_centered {
        for column in range_stepped(UNIT_POS as usize, rows.width, UNITS) {
            mean += f32::cast_from(x[start + column]);
        }
        mean = cube_sum(mean) / width;
    }
    for column in range_stepped(UNIT_POS as usize, rows.width, UNITS) {
        let centered = f32::cast_from(x[start + column]) - mean;
        squares += centered * centered;
    }
    (mean, 1.0 / (cube_sum(squares) / width + rows.epsilon).sqrt())
}

#[cube(launch)]
fn normalize<E: Float, W: Float>(
    x: &[E],
    weight: &[W],
    bias: &[W],
    y: &mut [E],
    rows: &Rows,
    #[comptime] has_bias: bool,
    #[define(E, W)] _elements: [ElemType; 2],
) {
    if CUBE_POS >= rows.count {
        terminate!();
    }
    let (mean, scale) = statistics_of::<E>(x, rows);
    for column in range_stepped(UNIT_POS as usize, rows.width, UNITS) {
        let index = CUBE_POS * rows.width + column;
        let mut value = (f32::cast_from(x[index]) - mean) * scale * f32::cast_from(weight[column]);
        if has_bias {
            value += f32::cast_from(bias[column]);
        }
        y[index] = E::cast_from(value);
    }
}

#[cube(launch)]
fn normalize_backward<E: Float, W: Float>(
    gradient: &[E],
    x: &[E],
    weight: &[W],
    of_x: &mut [E],
    statistics: &mut [f32],
    rows: &Rows,
    #[define(E, W)] _elements: [ElemType; 2],
) {
    if CUBE_POS >= rows.count {
        terminate!();
    }
    let (mean, scale) = statistics_of::<E>(x, rows);
    let (start, width) = (CUBE_POS * rows.width, f32::cast_from(rows.width));
    // The gradient's parts along the row of ones and along the normalized row do not pass.
    let mut along_ones = 0.0f32;
    let mut along_row = 0.0f32;
    for column in range_stepped(UNIT_POS as usize, rows.width, UNITS) {
        let weighted = f32::cast_from(gradient[start + column]) * f32::cast_from(weight[column]);
        along_row += weighted * (f32::cast_from(x[start + column]) - mean) * scale;
        if rows.is_centered {
            along_ones += weighted;
        }
    }
    along_row = cube_sum(along_row) / width;
    if rows.is_centered {
        along_ones = cube_sum(along_ones) / width;
    }
    for column in range_stepped(UNIT_POS as usize, rows.width, UNITS) {
        let weighted = f32::cast_from(gradient[start + column]) * f32::cast_from(weight[column]);
        let normalized = (f32::cast_from(x[start + column]) - mean) * scale;
        of_x[start + column] = E::cast_from((weighted - along_ones - normalized * along_row) * scale);
    }
    if UNIT_POS == 0 {
        statistics[2 * CUBE_POS] = mean;
        statistics[2 * CUBE_POS + 1] = scale;
    }
}

#[cube(launch)]
fn sum_for_parameters<E: Float>(
    gradient: &[E],
    x: &[E],
    statistics: &[f32],
    partial: &mut Partial,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS >= partial.units {
        terminate!();
    }
    let mut of_weight = 0.0f32;
    let mut of_bias = 0.0f32;
    for index in range_stepped(ABSOLUTE_POS, partial.elements, partial.units) {
        let (row, gradient) = (index / partial.width, f32::cast_from(gradient[index]));
        of_weight += gradient * (f32::cast_from(x[index]) - statistics[2 * row]) * statistics[2 * row + 1];
        of_bias += gradient;
    }
    partial.set(of_weight, of_bias);
}
