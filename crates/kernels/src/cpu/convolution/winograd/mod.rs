//! 3×3 convolution by Winograd's F(2×2, 3×3), as Lavin and Gray describe it: 16 multiplications for four pixels,
//! in place of 36. Its constants are 1 and ½, so it is about as exact as the direct sum.
//!
//! A *tile* is 2×2 pixels of the output. The 4×4 pixels that it reads, and each filter, are transformed into 16
//! *components*. Each component of the output is then a matrix product, over the channels.

mod transforms;

use std::array::from_fn;
use std::ops::Range;

use burn::tensor::DType;
use transforms::{
    LANES, Lanes, filter_transform, input_transform, lanes, lanes_mut, output_transform, transform,
    transposed_filter_transform, transposed_output_transform,
};

use super::{Convolution, Method, terms_in_partial_sum};
use crate::cpu::windows::Axis;
use crate::floats::Floats;
use crate::matrix::{Matrix, Store, Target, ranges};
use crate::output::Output;
use crate::scratch::Scratch;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::Values;
use crate::vector::vectorized;

const COMPONENTS: usize = 16;
/// With fewer, the transforms cost more than they save.
const LEAST_CHANNELS: usize = 16;
const LEAST_TILES: usize = 64;
/// Enough to be worth a pass over the filters, and few enough for their components to stay in the cache.
const TILES_IN_TASK: usize = 96;
/// For the weight's gradient, tiles are the depth of a product.
const TILES_IN_SUM: usize = 192;

pub(super) fn suits(it: &Convolution) -> bool {
    let is_plain = |axis: Axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1) && axis.before <= 2;
    let is_wide = |channels: usize| channels >= LEAST_CHANNELS && channels.is_multiple_of(LANES);
    // A paired microkernel would round the components to bf16, and their errors do not cancel.
    !it.microkernel.is_paired()
        && it.groups == 1
        && [it.windows.down, it.windows.across].into_iter().all(is_plain)
        && [it.channels, it.filters].into_iter().all(is_wide)
        && it.output_pixels() >= 4 * LEAST_TILES
}

pub(super) struct Winograd;

impl Method for Winograd {
    fn forward(&self, it: &Convolution, x: Floats, weight: &[f32], bias: &[f32]) -> Values {
        let weight = transform_filters(weight, it.channels, false);
        Tiling::new(it).convolve(it, x, from_fn(|index| weight.matrix(index).transposed()), bias)
    }

    /// It is a convolution too, with each filter turned by half a circle.
    fn input_gradient(&self, it: &Convolution, gradient: Floats, weight: &[f32]) -> Values {
        let (weight, Tiling { input, output, before }) =
            (transform_filters(weight, it.channels, true), Tiling::new(it));
        let tiling = Tiling { input: output, output: input, before: before.map(|before| 2 - before) };
        tiling.convolve(it, gradient, from_fn(|index| weight.matrix(index)), &vec![0.0; it.channels])
    }

    fn weight_gradient(&self, it: &Convolution, x: Floats, gradient: Floats) -> Values {
        let (tiling, size) = (Tiling::new(it), it.filters * it.channels);
        let of_output = Tiling { input: tiling.output, before: [0; 2], ..tiling };
        let blocks =
            Vec::from_iter(ranges(it.images * tiling.tiles()[0], TILES_IN_SUM.div_ceil(tiling.tiles()[1])));
        let sums = threads::map(
            blocks.chunks(terms_in_partial_sum(blocks.len(), COMPONENTS * size)),
            |_, blocks| {
                let mut sums = Components::new(it.filters, it.channels);
                for (index, rows) in blocks.iter().enumerate() {
                    let x = tiling.transform(x, it.channels, rows.clone(), input_transform);
                    let gradient =
                        of_output.transform(gradient, it.filters, rows.clone(), transposed_output_transform);
                    let store = if index == 0 { Store::Replace } else { Store::Add };
                    threads::map(sums.targets().into_iter(), |index, target| {
                        it.microkernel.multiply(
                            gradient.matrix(index).transposed(),
                            x.matrix(index),
                            store,
                            target,
                        );
                    });
                }
                sums
            },
        );
        let (filter, mut for_weight) = (9 * it.channels, Output::new(9 * size, DType::F32));
        let in_task = ELEMENTS_IN_TASK.div_ceil(filter);
        threads::map(for_weight.chunks(in_task * filter), |task, block| {
            block.write(
                #[inline(always)]
                |filters| {
                    for (row, filter) in (task * in_task..).zip(filters.chunks_mut(filter)) {
                        let filter: &mut [Lanes] = lanes_mut(filter);
                        for sums in &sums {
                            let count = it.channels / LANES;
                            transform(
                                sums.of_row(row),
                                transposed_filter_transform,
                                #[inline(always)]
                                |y, x, lane, value| {
                                    let sum = &mut filter[(3 * y + x) * count + lane];
                                    *sum = *sum + value;
                                },
                            );
                        }
                    }
                },
            );
        });
        for_weight.into()
    }
}

/// The sizes of the images, down and across. The tiles are numbered row by row, image after image.
#[derive(Clone, Copy)]
struct Tiling {
    input: [usize; 2],
    output: [usize; 2],
    before: [usize; 2],
}

impl Tiling {
    fn new(it: &Convolution) -> Self {
        let axes = [it.windows.down, it.windows.across];
        Self {
            input: axes.map(|axis| axis.input),
            output: axes.map(|axis| axis.output),
            before: axes.map(|axis| axis.before),
        }
    }

    fn tiles(self) -> [usize; 2] {
        self.output.map(|pixels| pixels.div_ceil(2))
    }

    /// The first row of the output that a row of tiles gives.
    fn output_row(self, tile_row: usize) -> usize {
        tile_row / self.tiles()[0] * self.output[0] + tile_row % self.tiles()[0] * 2
    }

    /// Each component of the `weight` is `[channels, filters]`.
    fn convolve(self, it: &Convolution, x: Floats, weight: [Matrix; COMPONENTS], bias: &[f32]) -> Values {
        let ([channels, filters], [down, across]) = (weight[0].shape(), self.tiles());
        let weight = threads::map(weight.into_iter(), |_, weight| it.microkernel.pack(weight));
        let (count, row) = (it.images * down, self.output[1] * filters);
        let tasks = (count * across).div_ceil(TILES_IN_TASK).next_multiple_of(threads::available());
        let mut output = Output::new(self.output_row(count) * row, it.dtype);
        let mut rest = output.matrix(row);
        let tasks = ranges(count, count.div_ceil(tasks))
            .map(|rows| (rest.take_first(0, self.output_row(rows.end) - self.output_row(rows.start)), rows));
        threads::map(tasks, |_, (block, rows)| {
            let x = self.transform(x, channels, rows.clone(), input_transform);
            let mut products = Components::new(rows.len() * across, filters);
            for (index, (weight, target)) in weight.iter().zip(products.targets()).enumerate() {
                weight.multiply(x.matrix(index), Store::Replace, target);
            }
            block.write(
                #[inline(always)]
                |output| self.write_tiles(&products, rows, lanes(bias), lanes_mut(output)),
            );
        });
        output.into()
    }

    /// The components of some rows of tiles, each from the `N`×`N` pixels at its corner.
    fn transform<const N: usize>(
        self,
        x: Floats,
        channels: usize,
        tile_rows: Range<usize>,
        along_axis: impl Fn([Lanes; N]) -> [Lanes; 4] + Sync + Copy,
    ) -> Components {
        let ([height, width], [down, across]) = (self.input, self.tiles());
        let mut components = Components::new(tile_rows.len() * across, channels);
        let (zeros, count) = (Scratch::zeros(channels), channels / LANES);
        let (spacing, stride) = (components.spacing / LANES, components.stride);
        threads::map(components.values.chunks_mut(across * stride).zip(tile_rows), |_, (tiles, tile_row)| {
            let inside = |axis: usize, place: usize| {
                place.checked_sub(self.before[axis]).filter(|&it| it < self.input[axis])
            };
            let rows: [_; N] = from_fn(|y| {
                let row = tile_row / down * height + inside(0, tile_row % down * 2 + y)?;
                Some(x.chunk(row, width * channels).widened())
            });
            vectorized(
                #[inline(always)]
                || {
                    for (column, tile) in tiles.chunks_mut(stride).enumerate() {
                        let (mut pixels, tile) = ([[lanes(&zeros); N]; N], lanes_mut(tile));
                        for (row, pixels) in rows.iter().zip(&mut pixels) {
                            for (x, pixel) in (2 * column..).zip(pixels) {
                                if let (Some(row), Some(x)) = (row, inside(1, x)) {
                                    *pixel = &lanes(row)[x * count..][..count];
                                }
                            }
                        }
                        transform(
                            pixels,
                            along_axis,
                            #[inline(always)]
                            |y, x, lane, value| tile[(4 * y + x) * spacing + lane] = value,
                        );
                    }
                },
            );
        });
        components
    }

    /// The last tile of an odd row or column reaches past the image.
    #[inline(always)]
    fn write_tiles(
        self,
        products: &Components,
        tile_rows: Range<usize>,
        bias: &[Lanes],
        output: &mut [Lanes],
    ) {
        let (first, width, across) = (self.output_row(tile_rows.start), self.output[1], self.tiles()[1]);
        for (index, tile_row) in tile_rows.enumerate() {
            let [top, bottom] = [self.output_row(tile_row) - first, self.output_row(tile_row + 1) - first];
            for column in 0..across {
                transform(
                    products.of_row(index * across + column),
                    output_transform,
                    #[inline(always)]
                    |y, x, lane, value| {
                        if top + y < bottom && 2 * column + x < width {
                            output[((top + y) * width + 2 * column + x) * bias.len() + lane] =
                                value + bias[lane];
                        }
                    },
                );
            }
        }
    }
}

fn transform_filters(weight: &[f32], channels: usize, is_turned: bool) -> Components {
    let (filter, count) = (9 * channels, channels / LANES);
    let mut components = Components::new(weight.len() / filter, channels);
    let (spacing, stride, in_task) =
        (components.spacing / LANES, components.stride, ELEMENTS_IN_TASK.div_ceil(filter));
    let tasks = components.values.chunks_mut(in_task * stride).zip(weight.chunks(in_task * filter));
    threads::map(tasks, |_, (rows, filters)| {
        vectorized(
            #[inline(always)]
            || {
                for (row, filter) in rows.chunks_mut(stride).zip(filters.chunks(filter)) {
                    let tap = |index: usize| {
                        &lanes(filter)[if is_turned { 8 - index } else { index } * count..][..count]
                    };
                    let row = lanes_mut(row);
                    transform(
                        from_fn(|y| from_fn(|x| tap(3 * y + x))),
                        filter_transform,
                        #[inline(always)]
                        |y, x, lane, value| row[(4 * y + x) * spacing + lane] = value,
                    );
                }
            },
        );
    });
    components
}

/// A row for each tile or filter, with its 16 components side by side.
struct Components {
    values: Scratch,
    channels: usize,
    /// From one component to the next.
    spacing: usize,
    /// From one row to the next.
    stride: usize,
}

impl Components {
    fn new(rows: usize, channels: usize) -> Self {
        // A cache line is left after each component and each row, or they would all compete for the same sets.
        let spacing = channels + 16;
        let stride = COMPONENTS * spacing + 16;
        Self { values: Scratch::new(rows * stride), channels, spacing, stride }
    }

    fn columns(&self, index: usize) -> Range<usize> {
        index * self.spacing..index * self.spacing + self.channels
    }

    fn matrix(&self, index: usize) -> Matrix<'_> {
        Matrix::new(&*self.values, self.stride).columns(self.columns(index))
    }

    fn targets(&mut self) -> Vec<Target<'_>> {
        let (stride, spacing, channels) = (self.stride, self.spacing, self.channels);
        let blocks = Target::new(&mut self.values, stride).blocks([usize::MAX / 2, spacing]);
        blocks.into_iter().take(COMPONENTS).map(|block| block.columns(0..channels)).collect()
    }

    #[inline(always)]
    fn of_row(&self, row: usize) -> [[&[Lanes]; 4]; 4] {
        let (row, mut components) =
            (lanes(&self.values[row * self.stride..][..self.stride]), [[&[][..]; 4]; 4]);
        for (index, component) in components.as_flattened_mut().iter_mut().enumerate() {
            *component = &row[index * self.spacing / LANES..][..self.channels / LANES];
        }
        components
    }
}
