//! Pooling all channels of a pixel at once.

use crate::cpu::windows::Windows;
use crate::floats::Floats;
use crate::matrix::ranges;
use crate::output::Output;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::{Order, Values};

pub(super) struct Pooling {
    pub(super) windows: Windows,
    pub(super) images: usize,
    pub(super) channels: usize,
}

impl Pooling {
    /// Also gives the tap that each value comes from.
    pub(super) fn forward(&self, x: Floats) -> (Values, Vec<u16>) {
        let (windows, channels, count) =
            (&self.windows, self.channels, self.images * self.windows.in_image());
        let (mut output, mut chosen) = (Output::new(count * channels, x.dtype()), vec![0; count * channels]);
        let in_task =
            ELEMENTS_IN_TASK.div_ceil(channels * windows.taps()).next_multiple_of(windows.across.output);
        let blocks = output.chunks(in_task * channels).zip(chosen.chunks_mut(in_task * channels));
        threads::map(blocks.zip(ranges(count, in_task)), |_, ((block, chosen), range)| {
            let pixels = windows.pixels_of(range.clone());
            let x = x.slice(pixels.start * channels..pixels.end * channels).widened();
            block.write(
                #[inline(always)]
                |output| {
                    let results = output.chunks_mut(channels).zip(chosen.chunks_mut(channels));
                    for (window, (output, chosen)) in windows.iter(range).zip(results) {
                        output.fill(f32::NEG_INFINITY);
                        chosen.fill(window.first_tap() as u16);
                        window.for_each_tap(
                            #[inline(always)]
                            |tap, pixel| {
                                take_larger(
                                    output,
                                    chosen,
                                    &x[(pixel - pixels.start) * channels..],
                                    tap as u16,
                                )
                            },
                        );
                    }
                },
            );
        });
        (Values::from(output).labelled(Order::ChannelsLast), chosen)
    }

    pub(super) fn backward(&self, gradient: Floats, chosen: &[u16]) -> Values {
        let (windows, channels) = (&self.windows, self.channels);
        let images = ELEMENTS_IN_TASK.div_ceil(windows.pixels_in_image() * channels);
        let [from, to] = [windows.pixels_in_image(), windows.in_image()].map(|pixels| pixels * channels);
        let mut for_x = Output::new(self.images * from, gradient.dtype());
        threads::map(for_x.chunks(images * from).zip(chosen.chunks(images * to)), |task, (block, chosen)| {
            let gradient = gradient.chunk(task, images * to).widened();
            block.write(
                #[inline(always)]
                |for_x| {
                    let results = gradient.chunks(channels).zip(chosen.chunks(channels));
                    for (window, (gradient, chosen)) in windows.iter(0..results.len()).zip(results) {
                        window.for_each_tap(
                            #[inline(always)]
                            |tap, pixel| {
                                let sums = &mut for_x[pixel * channels..][..channels];
                                for ((sum, &gradient), &chosen) in sums.iter_mut().zip(gradient).zip(chosen) {
                                    *sum += if chosen == tap as u16 { gradient } else { 0.0 };
                                }
                            },
                        );
                    }
                },
            );
        });
        Values::from(for_x).labelled(Order::ChannelsLast)
    }
}

/// It has no conditional store, which the compiler would turn into a masked one, and AMD's are slow.
#[inline(always)]
fn take_larger(largest: &mut [f32], chosen: &mut [u16], values: &[f32], tap: u16) {
    for ((largest, chosen), &value) in largest.iter_mut().zip(chosen).zip(values) {
        let is_better = (value > *largest) | value.is_nan() & !largest.is_nan();
        // The taps come in rising order.
        *chosen = (*chosen).max(if is_better { tap } else { 0 });
        let larger = if value > *largest { value } else { *largest };
        *largest = f32::from_bits(larger.to_bits() | if value.is_nan() { u32::MAX } else { 0 });
    }
}
