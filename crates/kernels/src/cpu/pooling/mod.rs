//! Max pooling over images. Of equal values it takes the first, and a NaN before any number.

mod channels_last;
mod planar;

use burn::tensor::Tensor;

use super::windows::{Axis, Windows};
use crate::graph::{Input, record};
use crate::values::Order;

/// With fewer, a pixel's channels do not fill the vectors.
const LEAST_CHANNELS: usize = 16;

/// Also returns `None` if a window holds only padding.
pub(crate) fn max_pool2d(x: &Tensor<4>, axes @ [down, across]: [Axis; 2]) -> Option<Tensor<4>> {
    let (input, [images, channels, ..], windows) = (Input::new(x)?, x.dims(), Windows::new(axes));
    if !windows.all_see_a_pixel() {
        return None;
    }
    let shape = [images, channels, down.output, across.output];
    if input.order() == Order::ChannelsLast
        && channels >= LEAST_CHANNELS
        && u16::try_from(windows.taps()).is_ok()
    {
        let pooling = channels_last::Pooling { windows, images, channels };
        let (output, taps) = pooling.forward(input.values_in(Order::ChannelsLast).floats());
        return Some(record([input], (output, shape), move |gradient| {
            [Some(pooling.backward(gradient.floats(), &taps))]
        }));
    }
    let (output, places) = planar::forward(input.values().floats(), &windows)?;
    Some(record([input], (output, shape), move |gradient| {
        [Some(planar::backward(gradient.floats(), &places, &windows))]
    }))
}
