//! Pooling one channel after another.

use std::hint::select_unpredictable;

use crate::cpu::windows::Windows;
use crate::floats::Floats;
use crate::output::Output;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::Values;

/// Also gives the place in its plane that each value comes from, unless 32 bits cannot count those.
pub(super) fn forward(x: Floats, windows: &Windows) -> Option<(Values, Vec<u32>)> {
    let (plane, pooled, taps) = (windows.pixels_in_image(), windows.in_image(), windows.taps());
    u32::try_from(plane).ok()?;
    // The places that each window reads. One that overlaps the padding repeats its last.
    let mut reads = Vec::new();
    for window in windows.iter(0..pooled) {
        let end = reads.len() + taps;
        window.for_each_tap(|_, pixel| reads.push(pixel as u32));
        reads.resize(end, reads[reads.len() - 1]);
    }
    let (planes, length) = (ELEMENTS_IN_TASK.div_ceil(plane), x.len() / plane * pooled);
    let (mut output, mut places) = (Output::new(length, x.dtype()), vec![0; length]);
    threads::map(
        output.chunks(planes * pooled).zip(places.chunks_mut(planes * pooled)),
        |task, (block, places)| {
            let x = x.chunk(task, planes * plane).widened();
            block.write(|output| {
                for ((output, places), x) in
                    output.chunks_mut(pooled).zip(places.chunks_mut(pooled)).zip(x.chunks(plane))
                {
                    // The usual windows get a loop that is unrolled.
                    match taps {
                        4 => {
                            pool(x, reads.as_chunks::<4>().0.iter().map(|window| &window[..]), output, places)
                        }
                        9 => {
                            pool(x, reads.as_chunks::<9>().0.iter().map(|window| &window[..]), output, places)
                        }
                        _ => pool(x, reads.chunks_exact(taps), output, places),
                    }
                }
            });
        },
    );
    Some((output.into(), places))
}

pub(super) fn backward(gradient: Floats, places: &[u32], windows: &Windows) -> Values {
    let (plane, pooled) = (windows.pixels_in_image(), windows.in_image());
    let (planes, mut for_x) =
        (ELEMENTS_IN_TASK.div_ceil(plane), Output::new(places.len() / pooled * plane, gradient.dtype()));
    threads::map(
        for_x.chunks(planes * plane).zip(places.chunks(planes * pooled)),
        |task, (block, places)| {
            let gradient = gradient.chunk(task, planes * pooled).widened();
            block.write(|for_x| {
                for (for_x, (gradient, places)) in
                    for_x.chunks_mut(plane).zip(gradient.chunks(pooled).zip(places.chunks(pooled)))
                {
                    places
                        .iter()
                        .zip(gradient)
                        .for_each(|(&place, gradient)| for_x[place as usize] += gradient);
                }
            });
        },
    );
    for_x.into()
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
