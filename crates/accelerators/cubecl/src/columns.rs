//! Two sums for each column of a matrix, in two launches.
//!
//! In the first, which is the caller's, a unit takes one column of every so many rows. Neighbouring units then read
//! neighbouring elements. The second adds up each column's units.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::launch::{Gpu, UNITS, buffer, cube_sum, cubes, element, units};

/// Enough to keep a large GPU busy.
const MOST_UNITS: usize = 1 << 17;
const LEAST_ROWS_PER_UNIT: usize = 8;

pub(crate) struct ColumnSums {
    /// `[2, units]`.
    partial: CubeTensor,
    rows: usize,
    width: usize,
    units: usize,
}

/// What the first launch gets.
#[derive(CubeType, CubeLaunch)]
pub(crate) struct Partial {
    sums: Box<[f32]>,
    pub(crate) elements: usize,
    pub(crate) width: usize,
    /// A multiple of the width. A unit takes the elements from its position on, this far apart.
    pub(crate) units: usize,
}

#[cube]
impl Partial {
    pub(crate) fn set(&mut self, first: f32, second: f32) {
        self.sums[ABSOLUTE_POS] = first;
        self.sums[self.units + ABSOLUTE_POS] = second;
    }
}

impl ColumnSums {
    pub(crate) fn new(gpu: &Gpu, rows: usize, width: usize) -> Self {
        let units = (MOST_UNITS / width).clamp(1, rows.div_ceil(LEAST_ROWS_PER_UNIT)) * width;
        Self { partial: gpu.empty([2 * units], DType::F32), rows, width, units }
    }

    pub(crate) fn cubes(&self) -> CubeCount {
        cubes(self.units.div_ceil(UNITS))
    }

    pub(crate) fn partial(&self) -> PartialLaunch {
        PartialLaunch::new(buffer(&self.partial), self.rows * self.width, self.width, self.units)
    }

    pub(crate) fn finish(self, gpu: &Gpu, dtype: DType) -> [CubeTensor; 2] {
        let sums = [(); 2].map(|()| gpu.empty([self.width], dtype));
        let [first, second] = sums.each_ref().map(buffer);
        add_up::launch(
            &gpu.client,
            cubes(self.width),
            units(),
            self.partial(),
            first,
            second,
            element(&sums[0]),
        );
        sums
    }
}

#[cube(launch)]
fn add_up<E: Float>(partial: &Partial, firsts: &mut [E], seconds: &mut [E], #[define(E)] _element: ElemType) {
    let column = CUBE_POS;
    if column >= partial.width {
        terminate!();
    }
    let mut first = 0.0f32;
    let mut second = 0.0f32;
    for unit in
        range_stepped(column + UNIT_POS as usize * partial.width, partial.units, UNITS * partial.width)
    {
        first += partial.sums[unit];
        second += partial.sums[partial.units + unit];
    }
    let (first, second) = (cube_sum(first), cube_sum(second));
    if UNIT_POS == 0 {
        firsts[column] = E::cast_from(first);
        seconds[column] = E::cast_from(second);
    }
}
