//! Convolution over images. There are four methods, of which three have the channels last.

mod depthwise;
mod im2col;
mod planar;
mod planes;
mod winograd;

use burn::tensor::{DType, Tensor};

use super::channels::Channels;
use super::windows::{Axis, Windows};
use crate::floats::Floats;
use crate::graph::{Input, record};
use crate::matrix::Microkernel;
use crate::values::{Order, Values, transpose_each};

/// Tasks each sum a gradient for the whole weight. Their number is fixed, so that threads do not change the sum.
const MOST_PARTIAL_SUMS: usize = 16;
/// A larger sum would not stay in a core's cache. There is then only one, and all threads work on each term.
const LARGEST_PARTIAL_SUM: usize = 1 << 17;
/// With fewer, a pixel's channels do not fill the vectors.
const LEAST_DEPTHWISE_CHANNELS: usize = 16;
/// A group with no more channels and filters than this would leave half of a tile empty.
const MOST_PLANAR_CHANNELS: usize = 8;

pub(crate) fn conv2d(
    x: &Tensor<4>,
    weight: &Tensor<4>,
    bias: Option<&Tensor<1>>,
    axes @ [down, across]: [Axis; 2],
    groups: usize,
) -> Option<Tensor<4>> {
    let ([images, channels, ..], [filters, ..], dtype) = (x.dims(), weight.dims(), x.dtype());
    let inputs = [Input::new(x)?, Input::new(weight)?, Input::bias(bias, filters)?];
    let [wants_x, wants_weight, wants_bias] = inputs.each_ref().map(|input| input.wants_gradient);
    let microkernel = Microkernel::new(dtype);
    let it =
        Convolution { windows: Windows::new(axes), images, channels, filters, groups, dtype, microkernel };
    let method = it.method();
    let (x, weight) = (inputs[0].values_in(method.order()), inputs[1].values());
    let output = method.forward(
        &it,
        x.floats(),
        &it.taps_first(&weight).floats().widened(),
        &inputs[2].values().to_vec(),
    );
    // The input is saved only for the weight's gradient, and the weight only for the input's.
    let (x, weight) = (wants_weight.then_some(x), wants_x.then_some(inputs[1].save(weight, Input::values)));
    let shape = [images, filters, down.output, across.output];
    Some(record(inputs, (output.labelled(method.order()), shape), move |gradient| {
        let gradient = gradient.floats();
        let for_weight = x.map(|x| {
            let sums = method.weight_gradient(&it, x.floats(), gradient);
            transpose_each(sums.floats(), [it.windows.taps(), channels / groups], dtype)
        });
        let for_x = weight.map(|weight| {
            method
                .input_gradient(&it, gradient, &it.taps_first(&weight()).floats().widened())
                .labelled(method.order())
        });
        [
            for_x,
            for_weight,
            wants_bias
                .then(|| Values::rounded(Channels::new(&shape, method.order()).sum_of(gradient), dtype)),
        ]
    }))
}

/// The weight and its gradient are `[filters, taps, channels of a group]`, in f32.
trait Method: Sync {
    /// That of the images and their gradients.
    fn order(&self) -> Order {
        Order::ChannelsLast
    }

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
        if [self.channels, self.filters] == [self.groups; 2] && self.groups >= LEAST_DEPTHWISE_CHANNELS {
            &depthwise::Depthwise
        } else if self.channels.max(self.filters) / self.groups <= MOST_PLANAR_CHANNELS {
            &planar::Planar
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
