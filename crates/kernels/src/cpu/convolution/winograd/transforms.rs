//! The transforms along one axis, on several channels at once.

use std::ops::{Add, Sub};

use crate::vector;

pub(super) const LANES: usize = 8;

/// Applies `along_axis` down and then across a square of channels, and gives `take` each result with its row, its
/// column and its place among the channels.
#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "these loops must be unrolled, and iterators are not always inlined"
)]
pub(super) fn transform<const FROM: usize, const TO: usize>(
    mut square: [[&[Lanes]; FROM]; FROM],
    along_axis: impl Fn([Lanes; FROM]) -> [Lanes; TO],
    mut take: impl FnMut(usize, usize, usize, Lanes),
) {
    let count = square[0][0].len();
    for channels in square.as_flattened_mut() {
        *channels = &channels[..count];
    }
    for lane in 0..count {
        let mut rows = [[Lanes::ZERO; FROM]; TO];
        for x in 0..FROM {
            let mut column = [Lanes::ZERO; FROM];
            for y in 0..FROM {
                column[y] = square[y][x][lane];
            }
            let column = along_axis(column);
            for y in 0..TO {
                rows[y][x] = column[y];
            }
        }
        for y in 0..TO {
            let row = along_axis(rows[y]);
            for x in 0..TO {
                take(y, x, lane, row[x]);
            }
        }
    }
}

#[inline(always)]
pub(super) fn input_transform([a, b, c, d]: [Lanes; 4]) -> [Lanes; 4] {
    [a - c, b + c, c - b, b - d]
}

#[inline(always)]
pub(super) fn filter_transform([a, b, c]: [Lanes; 3]) -> [Lanes; 4] {
    [a, (a + c + b).half(), (a + c - b).half(), c]
}

#[inline(always)]
pub(super) fn output_transform([a, b, c, d]: [Lanes; 4]) -> [Lanes; 2] {
    [a + b + c, b - c - d]
}

#[inline(always)]
pub(super) fn transposed_output_transform([a, b]: [Lanes; 2]) -> [Lanes; 4] {
    [a, a + b, a - b, Lanes::ZERO - b]
}

#[inline(always)]
pub(super) fn transposed_filter_transform([a, b, c, d]: [Lanes; 4]) -> [Lanes; 3] {
    [a + (b + c).half(), (b - c).half(), (b + c).half() + d]
}

/// Neighbouring channels, which the compiler keeps in a vector.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(super) struct Lanes([f32; LANES]);

#[inline(always)]
pub(super) fn lanes(values: &[f32]) -> &[Lanes] {
    bytemuck::cast_slice(values)
}

#[inline(always)]
pub(super) fn lanes_mut(values: &mut [f32]) -> &mut [Lanes] {
    bytemuck::cast_slice_mut(values)
}

impl Lanes {
    const ZERO: Self = Self([0.0; LANES]);

    #[inline(always)]
    fn half(mut self) -> Self {
        vector::scale(&mut self.0, 0.5);
        self
    }
}

impl Add for Lanes {
    type Output = Self;

    #[inline(always)]
    fn add(mut self, other: Self) -> Self {
        for lane in 0..LANES {
            self.0[lane] += other.0[lane];
        }
        self
    }
}

impl Sub for Lanes {
    type Output = Self;

    #[inline(always)]
    fn sub(mut self, other: Self) -> Self {
        for lane in 0..LANES {
            self.0[lane] -= other.0[lane];
        }
        self
    }
}
