//! A right factor, in the order in which the tiles read it.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use pulp::{Arch, Simd, WithSimd};

use super::tiles::{self, Band, OutputElement};
use super::view::LINES_AT_ONCE;
use super::{Matrix, Target};
use crate::threads;
use crate::uninit::{Part, UninitBuffer};

/// A tile's rows of the left factor stay in the L1 cache at this depth.
const MOST_DEPTH: usize = 288;
const LINE: usize = 16;

/// Aligned, because a vector that straddled two cache lines would take two loads.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; LINE]);

/// The rows are cut into bands, and each band into panels of one tile's width. Both are padded with zeros.
pub(crate) struct Packed {
    lines: Vec<CacheLine>,
    lines_in_band: usize,
    band: usize,
    shape: [usize; 2],
}

impl Packed {
    pub(crate) fn new(matrix: Matrix) -> Self {
        struct Pack<'a>(Matrix<'a>);
        impl WithSimd for Pack<'_> {
            type Output = Packed;

            fn with_simd<S: Simd>(self, simd: S) -> Packed {
                Packed::for_instructions(simd, self.0)
            }
        }
        Arch::new().dispatch(Pack(matrix))
    }

    fn for_instructions<S: Simd>(simd: S, matrix: Matrix) -> Self {
        let shape @ [depth, width] = matrix.shape();
        let band = depth.div_ceil(depth.div_ceil(MOST_DEPTH));
        let lines_in_band = (band * width.next_multiple_of(tiles::width::<S>())).div_ceil(LINE);
        let mut lines = UninitBuffer::<CacheLine>::new(depth.div_ceil(band) * lines_in_band);
        let bands_in_task = threads::ELEMENTS_IN_TASK.div_ceil(band * width);
        threads::map(lines.parts(bands_in_task * lines_in_band), |task, part| {
            let write = |lines: &mut [MaybeUninit<CacheLine>]| {
                for (index, lines) in (task * bands_in_task..).zip(lines.chunks_mut(lines_in_band)) {
                    let rows = matrix.rows(index * band..depth.min((index + 1) * band));
                    // SAFETY: a line is that many floats, and nothing else.
                    let floats = unsafe {
                        std::slice::from_raw_parts_mut(lines.as_mut_ptr().cast(), lines.len() * LINE)
                    };
                    simd.vectorize(
                        #[inline(always)]
                        || pack::<S>(rows, band, floats),
                    );
                }
            };
            // SAFETY: the chunks cover the part, and `pack` writes all of each.
            unsafe { part.written(write) };
        });
        Self { lines: lines.into_vec(), lines_in_band, band, shape }
    }

    /// Fills `part` with `left` times this, plus `bias` in each row. `bias` may be empty.
    pub(crate) fn write_product<'p>(&self, left: Matrix, bias: &[f32], part: Part<'p, f32>) -> &'p mut [f32] {
        let ([rows, depth], width) = (left.shape(), self.shape[1]);
        assert!(
            depth == self.shape[0] && part.len() == rows * width,
            "the factors and the product fit each other"
        );
        let first = left.columns(0..self.band);
        // SAFETY: the tiles of one band write each of the product's elements.
        let sums = unsafe { part.written(|cells| self.multiply(0, first, bias, Target::new(cells, width))) };
        if depth > self.band {
            self.add_product_from(self.band, left.columns(self.band..depth), Target::new(sums, width));
        }
        sums
    }

    /// Adds `left` times this to `target`. Columns beyond the target's width are left out.
    pub(crate) fn add_product(&self, left: Matrix, target: Target) {
        self.add_product_from(0, left, target);
    }

    /// Like `add_product`, but with this factor's rows from `first` on, as many as `left` has columns.
    pub(crate) fn add_product_from(&self, first: usize, left: Matrix, target: Target) {
        self.multiply(first, left, &[], target);
    }

    fn multiply<T: OutputElement>(&self, first: usize, left: Matrix, bias: &[f32], target: Target<T>) {
        Arch::new().dispatch(Multiply { right: self, first, left, bias, target });
    }
}

struct Multiply<'a, 't, T> {
    right: &'a Packed,
    first: usize,
    left: Matrix<'a>,
    bias: &'a [f32],
    target: Target<'t, T>,
}

impl<T: OutputElement> WithSimd for Multiply<'_, '_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { right: &Packed { ref lines, lines_in_band, band, shape }, first, left, bias, mut target } =
            self;
        let end = first + left.shape()[1];
        assert!(end <= shape[0] && target.width <= shape[1], "the factors fit each other");
        for index in first / band..end.div_ceil(band) {
            let (from, to) = (first.max(index * band), end.min((index + 1) * band));
            let panels =
                &bytemuck::cast_slice(&lines[index * lines_in_band..][..lines_in_band])[from % band..];
            let left = left.columns(from - first..to - first);
            tiles::multiply_band(simd, left, Band { panels, stride: band, bias }, &mut target);
        }
    }
}

/// Writes all of `panels`, which are `band` deep.
#[inline(always)]
fn pack<S: Simd>(rows: Matrix, band: usize, panels: &mut [MaybeUninit<f32>]) {
    const ZERO: MaybeUninit<f32> = MaybeUninit::new(0.0);
    let ([depth, columns], width) = (rows.shape(), tiles::width::<S>());
    let (size, whole) = (band * width, columns / width);
    let of_panel =
        |panel: usize, rows: Range<usize>| panel * size + rows.start * width..panel * size + rows.end * width;
    // Zero the padding: the bottom of each whole panel, and whatever follows those.
    (0..whole).for_each(|panel| panels[of_panel(panel, depth..band)].fill(ZERO));
    panels[whole * size..].fill(ZERO);

    if rows.is_transposed {
        // Several columns at once give each strip a whole vector in one store.
        let grouped = if width.is_multiple_of(LINES_AT_ONCE) { columns - columns % LINES_AT_ONCE } else { 0 };
        for column in (0..grouped).step_by(LINES_AT_ONCE) {
            let (lines, _) = rows.lines_from::<LINES_AT_ONCE>(column);
            let strips = panels[of_panel(column / width, 0..depth)].chunks_exact_mut(width);
            for (row, strip) in (0..depth).zip(strips) {
                let mut values = [0.0; LINES_AT_ONCE];
                for line in 0..LINES_AT_ONCE {
                    values[line] = lines[line][..depth][row];
                }
                strip[column % width..][..LINES_AT_ONCE].write_copy_of_slice(&values);
            }
        }
        for column in grouped..columns {
            let strips = panels[of_panel(column / width, 0..depth)].chunks_exact_mut(width);
            for (strip, &value) in strips.zip(rows.line(column)) {
                strip[column % width].write(value);
            }
        }
        return;
    }
    for top in (0..depth).step_by(LINES_AT_ONCE) {
        let (lines, count) = rows.lines_from::<LINES_AT_ONCE>(top);
        for panel in 0..whole {
            for (strip, line) in panels[of_panel(panel, top..top + count)].chunks_exact_mut(width).zip(lines)
            {
                strip.write_copy_of_slice(&line[panel * width..][..width]);
            }
        }
        for (row, line) in (top..top + count).zip(lines).filter(|_| columns > whole * width) {
            panels[of_panel(whole, row..row + 1)][..columns % width]
                .write_copy_of_slice(&line[whole * width..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small integers, whose sums are exact in any order.
    fn check<S: Simd>(simd: S) {
        let numbers = |count: usize| Vec::from_iter((0..count).map(|index| (index * index % 7) as f32 - 3.0));
        for [rows, depth, width, first] in
            [[1, 1, 1, 0], [7, 300, 33, 0], [13, 600, 5, 210], [6, 250, 290, 3]]
        {
            let (left, right) = (numbers(rows * (depth - first)), numbers(depth * width));
            for is_transposed in [[false, false], [false, true], [true, false], [true, true]] {
                let view = |values, [rows, columns]: [usize; 2], is_transposed| match is_transposed {
                    true => Matrix::new(values, rows).transposed(),
                    false => Matrix::new(values, columns),
                };
                let left = view(&left, [rows, depth - first], is_transposed[0]);
                let right = view(&right, [depth, width], is_transposed[1]);
                let at = |matrix: Matrix, row, column| match matrix.is_transposed {
                    true => matrix.line(column)[row],
                    false => matrix.line(row)[column],
                };
                let term = |place, k| at(left, place / width, k - first) * at(right, k, place % width);
                let expected =
                    (0..rows * width).map(|place| (first..depth).fold(1.0, |sum, k| sum + term(place, k)));
                let mut sums = vec![1.0; rows * width];
                let (right, target) = (&Packed::for_instructions(simd, right), Target::new(&mut sums, width));
                Multiply { right, first, left, bias: &[], target }.with_simd(simd);
                assert!(expected.eq(sums), "{rows}×{depth}×{width}, {is_transposed:?}");
            }
        }
    }

    #[test]
    fn the_product_is_right_for_the_vectors_of_every_processor() {
        check(pulp::Scalar::new());
        check(pulp::Scalar128b);
        check(pulp::Scalar256b);
        check(pulp::Scalar512b);
    }
}
