//! The innermost loops: a tile of the product stays in registers while it is summed.
#![allow(unsafe_code)]

use pulp::Simd;

/// Twelve sums hide the latency of two multiply-add units, and leave AVX2 the three registers for the factors.
pub(super) const HEIGHT: usize = 6;
const UNROLLED: usize = 4;
/// One row of a tile.
type Strip<S> = [<S as Simd>::f32s; 2];

/// A row of tiles.
pub(super) struct Band {
    /// The words of the left factor. A short band repeats its last row, and drops the results.
    pub(super) rows: [*const f32; HEIGHT],
    pub(super) height: usize,
    pub(super) depth: usize,
    /// The words of the right factor, aligned to a vector.
    pub(super) panels: *const f32,
    pub(super) panel_stride: usize,
    pub(super) width: usize,
    /// What the products are added to: null, a bias with a stride of 0, or the target itself.
    pub(super) addend: *const f32,
    pub(super) addend_stride: usize,
    pub(super) target: *mut f32,
    pub(super) stride: usize,
}

impl Band {
    /// # Safety
    /// The addresses must be valid for the sizes beside them, and the panels must be as wide as two vectors of `S`.
    #[inline(always)]
    pub(super) unsafe fn multiply<S: Simd>(
        &self,
        simd: S,
        multiply_add: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s,
    ) {
        let (rows, width) = (self.rows, 2 * S::F32_LANES);
        for (index, column) in (0..self.width).step_by(width).enumerate() {
            for row in 0..HEIGHT {
                let first = self.target.wrapping_add(row * self.stride + column);
                [0, width / 2, width - 1].into_iter().for_each(|place| prefetch(first.wrapping_add(place)));
            }
            let (mut sums, unrolled) = ([[simd.splat_f32s(0.0); 2]; HEIGHT], self.depth / UNROLLED);
            // SAFETY: the caller's promise.
            unsafe {
                let panel = self.panels.add(index * self.panel_stride).cast::<Strip<S>>();
                for group in 0..unrolled {
                    for k in 0..UNROLLED {
                        step(simd, &mut sums, rows, panel, group * UNROLLED + k, &multiply_add);
                    }
                }
                for k in unrolled * UNROLLED..self.depth {
                    step(simd, &mut sums, rows, panel, k, &multiply_add);
                }
                if self.height == HEIGHT && column + width <= self.width {
                    self.store_whole(simd, sums, column);
                } else {
                    // A copy, or the sums would have an address, and so not stay in registers.
                    self.store_part(bytemuck::cast_slice(&{ sums }), width, column);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn store_whole<S: Simd>(&self, simd: S, mut sums: [Strip<S>; HEIGHT], column: usize) {
        let Self { addend, addend_stride, target, stride, .. } = *self;
        if !addend.is_null() {
            for (row, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the tile is within the band.
                let old =
                    unsafe { addend.add(row * addend_stride + column).cast::<Strip<S>>().read_unaligned() };
                *sum = [simd.add_f32s(old[0], sum[0]), simd.add_f32s(old[1], sum[1])];
            }
        }
        for (row, sum) in sums.into_iter().enumerate() {
            // SAFETY: the tile is within the band.
            unsafe { target.add(row * stride + column).cast::<Strip<S>>().write_unaligned(sum) };
        }
    }

    #[inline(always)]
    unsafe fn store_part(&self, sums: &[f32], width: usize, first: usize) {
        let Self { addend, addend_stride, target, stride, .. } = *self;
        for (row, sums) in sums.chunks(width).take(self.height).enumerate() {
            for (column, &sum) in (first..self.width).zip(sums) {
                // SAFETY: the element is within the band.
                unsafe {
                    let sum = if addend.is_null() {
                        sum
                    } else {
                        addend.add(row * addend_stride + column).read() + sum
                    };
                    target.add(row * stride + column).write(sum);
                }
            }
        }
    }
}

/// Adds the products at depth `k`.
#[inline(always)]
unsafe fn step<S: Simd>(
    simd: S,
    sums: &mut [Strip<S>; HEIGHT],
    rows: [*const f32; HEIGHT],
    panel: *const Strip<S>,
    k: usize,
    multiply_add: &impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s,
) {
    // SAFETY: `k` is less than the band's depth.
    let [low, high] = unsafe { panel.add(k).read() };
    for (row, sum) in rows.iter().zip(sums) {
        // SAFETY: the same.
        let left = simd.splat_f32s(unsafe { row.add(k).read() });
        *sum = [(*multiply_add)(left, low, sum[0]), (*multiply_add)(left, high, sum[1])];
    }
}

/// A hint that an address will be needed, which does nothing on other processors than x86.
#[inline(always)]
fn prefetch(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it takes any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}
