//! Max pooling over images.

use std::hint::select_unpredictable;

use burn::tensor::Tensor;

use super::windows::Axis;
use crate::graph::{Input, record};
use crate::threads;
use crate::uninit::UninitBuffer;

/// Also returns `None` if a window holds only padding.
pub(crate) fn max_pool2d(x: &Tensor<4>, [down, across]: [Axis; 2]) -> Option<Tensor<4>> {
    let (input, [images, channels, height, width]) = (Input::new(x)?, x.dims());
    let (x, windows, taps) = (input.values(), windows(down, across)?, down.taps * across.taps);
    let (plane, pooled) = (height * width, down.output * across.output);
    let planes = threads::ELEMENTS_IN_TASK.div_ceil(plane);

    let (mut output, mut places) =
        (UninitBuffer::new(images * channels * pooled), UninitBuffer::new(images * channels * pooled));
    let tasks =
        output.parts(planes * pooled).zip(places.parts(planes * pooled)).zip(x.chunks(planes * plane));
    threads::map(tasks, |_, ((output, places), x)| {
        let results = output.zeroed().chunks_mut(pooled).zip(places.zeroed().chunks_mut(pooled));
        for ((output, places), x) in results.zip(x.chunks(plane)) {
            // The usual windows get a loop that is unrolled.
            match taps {
                4 => pool(x, windows.as_chunks::<4>().0.iter().map(|window| &window[..]), output, places),
                9 => pool(x, windows.as_chunks::<9>().0.iter().map(|window| &window[..]), output, places),
                _ => pool(x, windows.chunks_exact(taps), output, places),
            }
        }
    });
    let (places, shape) = (places.into_vec(), [images, channels, down.output, across.output]);
    Some(record([input], (output.into_vec(), shape), move |gradient| {
        let mut for_x = UninitBuffer::<f32>::new(images * channels * plane);
        let tasks = for_x
            .parts(planes * plane)
            .zip(gradient.chunks(planes * pooled))
            .zip(places.chunks(planes * pooled));
        threads::map(tasks, |_, ((for_x, gradient), places)| {
            let sources = gradient.chunks(pooled).zip(places.chunks(pooled));
            for (for_x, (gradient, places)) in for_x.zeroed().chunks_mut(plane).zip(sources) {
                places.iter().zip(gradient).for_each(|(&place, gradient)| for_x[place as usize] += gradient);
            }
        });
        [Some(for_x.into_vec().into())]
    }))
}

/// The places in a channel that each window reads. One that overlaps the padding repeats its last.
fn windows(down: Axis, across: Axis) -> Option<Vec<u32>> {
    let reads = |axis: Axis, window: usize| {
        let read = move |tap: usize| (window * axis.stride + tap * axis.dilation).checked_sub(axis.before);
        (0..axis.taps).filter_map(read).filter(move |&index| index < axis.input)
    };
    let mut places = Vec::new();
    for (row, column) in (0..down.output).flat_map(|row| (0..across.output).map(move |column| (row, column)))
    {
        let start = places.len();
        for place in reads(down, row).flat_map(|y| reads(across, column).map(move |x| y * across.input + x)) {
            places.push(u32::try_from(place).ok()?);
        }
        places.resize(start + down.taps * across.taps, *places[start..].last()?);
    }
    Some(places)
}

/// Finds the first place of each window's largest value, or that of a NaN.
#[inline(always)]
fn pool<'a>(x: &[f32], windows: impl Iterator<Item = &'a [u32]>, output: &mut [f32], places: &mut [u32]) {
    let has_nan = x.iter().fold(false, |has_nan, value| has_nan | value.is_nan());
    for ((output, best), window) in output.iter_mut().zip(places).zip(windows) {
        let (mut place, mut most) = (window[0], x[window[0] as usize]);
        for &other in &window[1..] {
            let value = x[other as usize];
            place = select_unpredictable(value > most, other, place);
            most = if most > value { most } else { value };
        }
        (*output, *best) = (most, place);
        if has_nan && let Some(&place) = window.iter().find(|&&place| x[place as usize].is_nan()) {
            (*output, *best) = (f32::NAN, place);
        }
    }
}
