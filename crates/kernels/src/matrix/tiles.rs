//! The innermost loops: a tile of the product stays in registers while it is summed.

use std::mem::MaybeUninit;

use pulp::Simd;

use super::view::LINES_AT_ONCE;
use super::{Matrix, Target};

/// Twelve sums hide the latency of two multiply-add units, and leave AVX2 the three registers for the factors.
pub(super) const HEIGHT: usize = 6;
/// One row of a tile.
type Strip<S> = [<S as Simd>::f32s; 2];

/// Panels that are read for every row of tiles must stay in the L2 cache, which two threads may share.
const PANEL_BYTES: usize = 128 << 10;

pub(super) const fn width<S: Simd>() -> usize {
    2 * S::F32_LANES
}

/// Some rows of a packed factor.
pub(super) struct Band<'a, S: Simd> {
    pub(super) panels: &'a [Strip<S>],
    /// The strips from one panel to the next.
    pub(super) stride: usize,
    /// What each row of sums starts from. It may be empty.
    pub(super) bias: &'a [f32],
}

/// An element of a target. Storing adds to an `f32`, and initializes a `MaybeUninit`.
pub(super) trait OutputElement: Sized {
    /// Stores as much of `strip` as fits in `row`.
    fn store<S: Simd>(simd: S, row: &mut [Self], strip: &Strip<S>);
}

impl OutputElement for f32 {
    #[inline(always)]
    fn store<S: Simd>(simd: S, row: &mut [f32], strip: &Strip<S>) {
        match S::as_mut_simd_f32s(row) {
            ([low, high, ..], _) => {
                [*low, *high] = [simd.add_f32s(*low, strip[0]), simd.add_f32s(*high, strip[1])]
            }
            _ => crate::vector::add(row, bytemuck::cast_slice(strip)),
        }
    }
}

impl OutputElement for MaybeUninit<f32> {
    #[inline(always)]
    fn store<S: Simd>(_: S, row: &mut [Self], strip: &Strip<S>) {
        let values = bytemuck::cast_slice(strip);
        match row.get_mut(..width::<S>()) {
            Some(whole) => whole.write_copy_of_slice(values),
            None => row.write_copy_of_slice(&values[..row.len()]),
        };
    }
}

#[inline(always)]
pub(super) fn multiply_band<S: Simd, T: OutputElement>(
    simd: S,
    left: Matrix,
    band: Band<S>,
    target: &mut Target<T>,
) {
    let [rows, depth] = left.shape();
    let gathered = if left.is_transposed { gather(left) } else { Vec::new() };
    let (count, at_once) = (target.width.div_ceil(width::<S>()), PANEL_BYTES / size_of::<Strip<S>>() / depth);
    let mut starts = vec![[simd.splat_f32s(0.0); 2]; count];
    bytemuck::cast_slice_mut(&mut starts)[..band.bias.len()].copy_from_slice(band.bias);
    for first in (0..count).step_by(at_once) {
        for top in (0..rows).step_by(HEIGHT) {
            let lines = (!left.is_transposed).then(|| left.lines_from(top).0);
            for (index, start) in starts.iter().enumerate().skip(first).take(at_once) {
                let panel = &band.panels[index * band.stride..][..depth];
                let tile = Tile {
                    simd,
                    panel,
                    start,
                    top,
                    rows: HEIGHT.min(rows - top),
                    left: index * width::<S>(),
                };
                match &lines {
                    Some(lines) => tile.of_rows(lines, target),
                    None => tile.of_columns(&gathered[top / HEIGHT * depth..][..depth], target),
                }
            }
        }
    }
}

/// Copies the columns of each row of tiles side by side. In place they are a page apart, and evict each other.
#[inline(always)]
fn gather(left: Matrix) -> Vec<[f32; HEIGHT]> {
    let [rows, depth] = left.shape();
    let mut gathered = vec![[0.0; HEIGHT]; rows.div_ceil(HEIGHT) * depth];
    for first in (0..depth).step_by(LINES_AT_ONCE) {
        let (lines, count) = left.lines_from::<LINES_AT_ONCE>(first);
        for (tile, columns) in gathered.chunks_exact_mut(depth).enumerate() {
            for (column, line) in columns[first..first + count].iter_mut().zip(lines) {
                match line[tile * HEIGHT..].first_chunk() {
                    Some(whole) => *column = *whole,
                    None => column.iter_mut().zip(&line[tile * HEIGHT..]).for_each(|(to, from)| *to = *from),
                }
            }
        }
    }
    gathered
}

struct Tile<'a, S: Simd> {
    simd: S,
    panel: &'a [Strip<S>],
    start: &'a Strip<S>,
    top: usize,
    /// A short tile is computed whole, and the rows after these are dropped.
    rows: usize,
    left: usize,
}

impl<S: Simd> Tile<'_, S> {
    /// Inlined, its loop would share the registers with its callers', and run at half the speed.
    #[inline(never)]
    fn of_rows<T: OutputElement>(&self, lines: &[&[f32]; HEIGHT], target: &mut Target<T>) {
        self.simd.vectorize(
            #[inline(always)]
            move || {
                let (depth, [a, b, c, d, e, f]) = (self.panel.len(), *lines);
                let lines = [&a[..depth], &b[..depth], &c[..depth], &d[..depth], &e[..depth], &f[..depth]];
                let mut sums = [*self.start; HEIGHT];
                for (k, &[low, high]) in (0..depth).zip(self.panel) {
                    for row in 0..HEIGHT {
                        self.accumulate(&mut sums[row], lines[row][k], low, high);
                    }
                }
                self.store(sums, target);
            },
        );
    }

    #[inline(never)]
    fn of_columns<T: OutputElement>(&self, columns: &[[f32; HEIGHT]], target: &mut Target<T>) {
        self.simd.vectorize(
            #[inline(always)]
            move || {
                let mut sums = [*self.start; HEIGHT];
                for (&[low, high], column) in self.panel.iter().zip(columns) {
                    for row in 0..HEIGHT {
                        self.accumulate(&mut sums[row], column[row], low, high);
                    }
                }
                self.store(sums, target);
            },
        );
    }

    #[inline(always)]
    fn accumulate(&self, sum: &mut Strip<S>, value: f32, low: S::f32s, high: S::f32s) {
        let (simd, value) = (self.simd, self.simd.splat_f32s(value));
        *sum = [simd.mul_add_e_f32s(value, low, sum[0]), simd.mul_add_e_f32s(value, high, sum[1])];
    }

    #[inline(always)]
    fn store<T: OutputElement>(&self, sums: [Strip<S>; HEIGHT], target: &mut Target<T>) {
        // Most tiles are whole, and need none of the general case's checks.
        if self.rows == HEIGHT
            && self.left + width::<S>() <= target.width
            && let Some((cells, stride)) = target.evenly_from(self.top, self.left)
        {
            for (row, strip) in sums.iter().enumerate() {
                T::store(self.simd, &mut cells[row * stride..][..width::<S>()], strip);
            }
            return;
        }
        for (row, strip) in sums[..self.rows].iter().enumerate() {
            T::store(self.simd, &mut target.row(self.top + row)[self.left..], strip);
        }
    }
}
