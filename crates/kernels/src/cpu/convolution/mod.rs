//! Convolution over images, with the channels last. The shapes alone decide among three methods.

mod depthwise;
mod im2col;
mod winograd;

use burn::tensor::{DType, Tensor};

use super::sums::sum_of_rows;
use super::windows::{Axis, Windows};
use crate::floats::Floats;
use crate::graph::{Input, record};
use crate::matrix::Microkernel;
use crate::values::{Order, Values, transpose_each};

/// Tasks each sum a gradient for the whole weight. Their number is fixed, so that threads do not change the sum.
const MOST_PARTIAL_SUMS: usize = 16;
/// A larger sum would not stay in a core's cache. There is then only one, and all threads work on each term.
const LARGEST_PARTIAL_SUM: usize = 1 << 17;

pub(crate) fn conv2d(
    x: &Tensor<4>,
    weight: &Tensor<4>,
    bias: Option<&Tensor<1>>,
    axes @ [down, across]: [Axis; 2],
    groups: usize,
) -> Option<Tensor<4>> {
    let ([images, channels, ..], [filters, ..], dtype) = (x.dims(), weight.dims(), x.dtype());
    let inputs = [Input::new(x)?, Input::new(weight)?, Input::bias(bias, filters)?];
    if groups > 1 && groups == channels && filters > channels {
        return conv2d(&repeat_channels(x.clone(), filters / channels), weight, bias, axes, filters);
    }
    let [wants_x, wants_weight, wants_bias] = inputs.each_ref().map(|input| input.wants_gradient);
    let microkernel = Microkernel::new(dtype);
    let it =
        Convolution { windows: Windows::new(axes), images, channels, filters, groups, dtype, microkernel };
    let (method, x, weight) = (it.method(), inputs[0].values_in(Order::ChannelsLast), inputs[1].values());
    let output = method.forward(
        &it,
        x.floats(),
        &it.taps_first(&weight).floats().widened(),
        &inputs[2].values().to_vec(),
    );
    // The input is saved only for the weight's gradient, and the weight only for the input's.
    let (x, weight) = (wants_weight.then_some(x), wants_x.then_some(weight));
    let shape = [images, filters, down.output, across.output];
    Some(record(inputs, (output.in_order(Order::ChannelsLast), shape), move |gradient| {
        let gradient = gradient.floats();
        let for_weight = x.map(|x| {
            let sums = method.weight_gradient(&it, x.floats(), gradient);
            transpose_each(sums.floats(), [it.windows.taps(), channels / groups], dtype)
        });
        let for_x = weight.map(|weight| {
            method
                .input_gradient(&it, gradient, &it.taps_first(&weight).floats().widened())
                .in_order(Order::ChannelsLast)
        });
        [for_x, for_weight, wants_bias.then(|| Values::rounded(sum_of_rows(gradient, filters), dtype))]
    }))
}

/// It turns a depthwise convolution with several filters for each channel into one with a single filter.
fn repeat_channels(x: Tensor<4>, times: usize) -> Tensor<4> {
    let [images, channels, height, width] = x.dims();
    let repeated =
        x.permute([0, 2, 3, 1]).unsqueeze_dim::<5>(4).expand([images, height, width, channels, times]);
    repeated.reshape([images, height, width, channels * times]).permute([0, 3, 1, 2])
}

/// The weight and its gradient are `[filters, taps, channels of a group]`, in f32.
trait Method: Sync {
    fn forward(&self, it: &Convolution, x: Floats, weight: &[f32], bias: &[f32]) -> Values;
    fn input_gradient(&self, it: &Convolution, gradient: Floats, weight: &[f32]) -> Values;
    fn weight_gradient(&self, it: &Convolution, x: Floats, gradient: Floats) -> Values;
}

struct Convolution {
    windows: Windows,
    images: usize,
    channels: usize,
    filters: usize,
    groups: usize,
    dtype: DType,
    microkernel: Microkernel,
}

impl Convolution {
    fn method(&self) -> &'static dyn Method {
        if self.groups > 1 && self.groups == self.channels {
            &depthwise::Depthwise
        } else if winograd::suits(self) {
            &winograd::Winograd
        } else {
            &im2col::Im2col
        }
    }

    fn taps_first(&self, weight: &Values) -> Values {
        transpose_each(weight.floats(), [self.channels / self.groups, self.windows.taps()], DType::F32)
    }

    fn output_pixels(&self) -> usize {
        self.images * self.windows.in_image()
    }
}

/// How many terms go to each task that sums a gradient of this size.
fn terms_in_partial_sum(terms: usize, size: usize) -> usize {
    if size > LARGEST_PARTIAL_SUM { terms } else { terms.div_ceil(MOST_PARTIAL_SUMS) }
}
