//! Any convolution, as a matrix product for each group. A *patch* is what one window sees, copied into a row.
//!
//! The patches exist for one block of windows at a time, and stay in the cache.

use std::ops::Range;

use burn::tensor::DType;

use super::{Convolution, Method, terms_in_partial_sum};
use crate::cpu::windows::Window;
use crate::floats::Floats;
use crate::matrix::{Matrix, Packed, Store, Target, add_product, ranges, rows_in_task};
use crate::output::Output;
use crate::scratch::Scratch;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::Values;
use crate::vector::{self, vectorized};

/// A block's patches have about this many elements, but there are enough of them to be worth a pass over the weight.
const ELEMENTS_IN_BLOCK: usize = 1 << 16;
const LEAST_PATCHES: usize = 96;
/// For the weight's gradient, a block is the depth of a product.
const LEAST_PATCHES_IN_SUM: usize = 256;

pub(super) struct Im2col;

impl Method for Im2col {
    fn forward(&self, it: &Convolution, x: Floats, weight: &[f32], bias: &[f32]) -> Values {
        let (weights, filters) = (it.pack_groups(weight, Matrix::transposed), it.filters / it.groups);
        let in_task = rows_in_task(it.output_pixels(), it.patches_in_block(LEAST_PATCHES));
        let mut output = Output::new(it.output_pixels() * it.filters, it.dtype);
        let tasks = output.chunks(in_task * it.filters).zip(ranges(it.output_pixels(), in_task));
        threads::map(tasks, |_, (block, windows)| {
            block.write(|output| {
                for (group, (weight, own)) in weights.iter().zip(ranges(it.filters, filters)).enumerate() {
                    let (store, target) =
                        (Store::WithBias(&bias[own.clone()]), Target::new(output, it.filters).columns(own));
                    it.with_patches(x, windows.clone(), group, |patches| {
                        weight.multiply(patches, store, target)
                    });
                }
            });
        });
        output.into()
    }

    /// Windows overlap, so a task has whole images.
    fn input_gradient(&self, it: &Convolution, gradient: Floats, weight: &[f32]) -> Values {
        let (weights, filters) = (it.pack_groups(weight, |weight| weight), it.filters / it.groups);
        let (windows, image, patch) = (&it.windows, it.windows.pixels_in_image() * it.channels, it.patch());
        let in_block = it.patches_in_block(LEAST_PATCHES);
        let images = (in_block / windows.in_image()).clamp(1, it.images.div_ceil(threads::available()));
        let mut for_x = Output::new(it.images * image, it.dtype);
        threads::map(for_x.chunks(images * image), |task, block| {
            let gradient =
                Matrix::new(gradient.chunk(task, images * windows.in_image() * it.filters), it.filters);
            let [count, _] = gradient.shape();
            block.write(
                #[inline(always)]
                |for_x| {
                    for (group, (weight, own)) in weights.iter().zip(ranges(it.filters, filters)).enumerate()
                    {
                        for range in ranges(count, in_block * threads::available()) {
                            let (mut patches, gradient) = (
                                Scratch::new(range.len() * patch),
                                gradient.rows(range.clone()).columns(own.clone()),
                            );
                            threads::map(
                                patches.chunks_mut(in_block * patch).zip(ranges(range.len(), in_block)),
                                |_, (patches, rows)| {
                                    weight.multiply(
                                        gradient.rows(rows),
                                        Store::Replace,
                                        Target::new(patches, patch),
                                    );
                                },
                            );
                            for (window, patch) in windows.iter(range).zip(patches.chunks(patch)) {
                                it.for_each_run(
                                    &window,
                                    group,
                                    #[inline(always)]
                                    |pixels, taps| vector::add(&mut for_x[pixels], &patch[taps]),
                                );
                            }
                        }
                    }
                },
            );
        });
        for_x.into()
    }

    fn weight_gradient(&self, it: &Convolution, x: Floats, gradient: Floats) -> Values {
        let (gradient, filters, patch) =
            (Matrix::new(gradient, it.filters), it.filters / it.groups, it.patch());
        let blocks = Vec::from_iter(ranges(it.output_pixels(), it.patches_in_block(LEAST_PATCHES_IN_SUM)));
        let sums =
            threads::map(blocks.chunks(terms_in_partial_sum(blocks.len(), filters * patch)), |_, blocks| {
                let mut sums = vec![0.0; it.filters * patch];
                for windows in blocks {
                    for (group, (sums, own)) in
                        sums.chunks_mut(filters * patch).zip(ranges(it.filters, filters)).enumerate()
                    {
                        let (gradient, target) =
                            (gradient.rows(windows.clone()).columns(own), Target::new(sums, patch));
                        it.with_patches(x, windows.clone(), group, |patches| {
                            add_product(gradient.transposed(), patches, target)
                        });
                    }
                }
                sums
            });
        Values::rounded(vector::total(sums), DType::F32)
    }
}

impl Convolution {
    /// The elements of a patch.
    fn patch(&self) -> usize {
        self.windows.taps() * self.channels / self.groups
    }

    fn patches_in_block(&self, least: usize) -> usize {
        (ELEMENTS_IN_BLOCK / self.patch().max(self.filters)).next_multiple_of(least).max(least)
    }

    /// Packs `view` of each group's `[filters, patch]` weight.
    fn pack_groups<'w>(&self, weight: &'w [f32], view: fn(Matrix<'w>) -> Matrix<'w>) -> Vec<Packed> {
        let groups = weight.chunks(weight.len() / self.groups);
        threads::map(groups, |_, weight| self.microkernel.pack(view(Matrix::new(weight, self.patch()))))
    }

    /// Gives `take` the patches of a group, in the type of `x`.
    fn with_patches(&self, x: Floats, windows: Range<usize>, group: usize, take: impl FnOnce(Matrix)) {
        let (patch, in_task) = (self.patch(), ELEMENTS_IN_TASK.div_ceil(self.patch()));
        let mut scratch = Scratch::new(windows.len() * patch);
        let bytes = &mut bytemuck::cast_slice_mut(&mut scratch)[..windows.len() * patch * self.dtype.size()];
        threads::map(bytes.chunks_mut(in_task * patch * self.dtype.size()), |task, bytes| {
            let windows = windows.start + task * in_task..windows.end;
            match x {
                Floats::F32(x) => self.gather(x, windows, group, bytemuck::cast_slice_mut(bytes)),
                Floats::Bf16(x) => self.gather(x, windows, group, bytemuck::cast_slice_mut(bytes)),
            }
        });
        take(Matrix::new(Floats::from_bytes(bytes, self.dtype), patch));
    }

    fn gather<T: Copy + Default>(&self, x: &[T], windows: Range<usize>, group: usize, patches: &mut [T]) {
        vectorized(
            #[inline(always)]
            || {
                for (window, patch) in self.windows.iter(windows).zip(patches.chunks_exact_mut(self.patch()))
                {
                    if window.rows.len() * window.columns.len() < self.windows.taps() {
                        patch.fill(T::default());
                    }
                    self.for_each_run(
                        &window,
                        group,
                        #[inline(always)]
                        |pixels, taps| patch[taps].copy_from_slice(&x[pixels]),
                    );
                }
            },
        );
    }

    /// Gives `visit` each contiguous run that a window reads: its places in the images, and those in the patch.
    #[inline(always)]
    fn for_each_run(&self, window: &Window, group: usize, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let channels = self.channels;
        if self.groups == 1 && self.windows.across.dilation == 1 {
            let length = window.columns.len() * channels;
            return window.for_each_row(
                #[inline(always)]
                |tap, pixel| {
                    visit(
                        pixel * channels..pixel * channels + length,
                        tap * channels..tap * channels + length,
                    )
                },
            );
        }
        let own = channels / self.groups;
        window.for_each_tap(
            #[inline(always)]
            |tap, pixel| {
                let first = pixel * channels + group * own;
                visit(first..first + own, tap * own..(tap + 1) * own);
            },
        );
    }
}
