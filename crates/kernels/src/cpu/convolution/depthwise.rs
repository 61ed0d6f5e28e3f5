//! A filter for each channel. It has too little arithmetic for a matrix product, so it works tap by tap.

use burn::tensor::DType;

use super::{Convolution, MOST_PARTIAL_SUMS, Method};
use crate::floats::Floats;
use crate::matrix::{ranges, transpose};
use crate::output::Output;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::{Values, transpose_each};
use crate::vector::{self, vectorized};

pub(super) struct Depthwise;

impl Method for Depthwise {
    fn forward(&self, it: &Convolution, x: Floats, weight: &[f32], bias: &[f32]) -> Values {
        let (&Convolution { ref windows, channels, .. }, weight) = (it, by_tap(it, weight));
        let in_task = ELEMENTS_IN_TASK.div_ceil(channels).next_multiple_of(windows.across.output);
        let mut output = Output::new(it.output_pixels() * channels, it.dtype);
        threads::map(
            output.chunks(in_task * channels).zip(ranges(it.output_pixels(), in_task)),
            |_, (block, range)| {
                let pixels = windows.pixels_of(range.clone());
                let x = x.slice(pixels.start * channels..pixels.end * channels).widened();
                block.write(
                    #[inline(always)]
                    |output| {
                        for (window, sums) in windows.iter(range).zip(output.chunks_mut(channels)) {
                            sums.copy_from_slice(bias);
                            window.for_each_tap(
                                #[inline(always)]
                                |tap, pixel| {
                                    add_products(
                                        sums,
                                        &x[(pixel - pixels.start) * channels..],
                                        &weight[tap * channels..],
                                    )
                                },
                            );
                        }
                    },
                );
            },
        );
        output.into()
    }

    fn input_gradient(&self, it: &Convolution, gradient: Floats, weight: &[f32]) -> Values {
        let (&Convolution { ref windows, channels, .. }, weight) = (it, by_tap(it, weight));
        let image = windows.pixels_in_image() * channels;
        let (images, mut for_x) =
            (ELEMENTS_IN_TASK.div_ceil(image), Output::new(it.images * image, it.dtype));
        threads::map(for_x.chunks(images * image), |task, block| {
            let gradient = gradient.chunk(task, images * windows.in_image() * channels).widened();
            block.write(
                #[inline(always)]
                |for_x| {
                    for (window, gradient) in
                        windows.iter(0..gradient.len() / channels).zip(gradient.chunks(channels))
                    {
                        window.for_each_tap(
                            #[inline(always)]
                            |tap, pixel| {
                                add_products(
                                    &mut for_x[pixel * channels..],
                                    gradient,
                                    &weight[tap * channels..],
                                )
                            },
                        );
                    }
                },
            );
        });
        for_x.into()
    }

    fn weight_gradient(&self, it: &Convolution, x: Floats, gradient: Floats) -> Values {
        let &Convolution { ref windows, channels, .. } = it;
        let tasks = ranges(it.output_pixels(), it.output_pixels().div_ceil(MOST_PARTIAL_SUMS));
        let sums = vector::total(threads::map(tasks, |_, range| {
            let (pixels, mut sums) = (windows.pixels_of(range.clone()), vec![0.0; windows.taps() * channels]);
            let x = x.slice(pixels.start * channels..pixels.end * channels).widened();
            let gradient = gradient.slice(range.start * channels..range.end * channels).widened();
            vectorized(
                #[inline(always)]
                || {
                    for (window, gradient) in windows.iter(range).zip(gradient.chunks(channels)) {
                        window.for_each_tap(
                            #[inline(always)]
                            |tap, pixel| {
                                add_products(
                                    &mut sums[tap * channels..],
                                    gradient,
                                    &x[(pixel - pixels.start) * channels..],
                                )
                            },
                        );
                    }
                },
            );
            sums
        }));
        transpose_each(Floats::F32(&sums), [windows.taps(), channels], DType::F32)
    }
}

/// `[taps, channels]`.
fn by_tap(it: &Convolution, weight: &[f32]) -> Vec<f32> {
    let mut by_tap = vec![0.0; weight.len()];
    transpose(weight, it.windows.taps(), &mut by_tap);
    by_tap
}

/// For as many elements as the shortest slice has.
#[inline(always)]
fn add_products(sums: &mut [f32], left: &[f32], right: &[f32]) {
    for ((sum, left), right) in sums.iter_mut().zip(left).zip(right) {
        *sum += left * right;
    }
}
