//! Batch normalization, with the sum and the ReLU that may follow it. A row is the channels of one pixel.

use burn::tensor::{DType, Device, Tensor, TensorData};

use super::activation::relu_backward;
use super::elementwise::at;
use super::sums::{sum_of_rows, sum_over_rows};
use crate::floats::Floats;
use crate::graph::{Input, record};
use crate::ops::Statistics;
use crate::output::Output;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::{Order, Values};
use crate::vector;

/// What happens to the normalized values, in this order.
pub(crate) struct Epilogue<const D: usize> {
    pub(crate) shortcut: Option<Tensor<D>>,
    pub(crate) has_relu: bool,
}

/// Without a `given` mean and variance it uses the batch's, and the gradient flows through them.
pub(crate) fn batch_norm<const D: usize>(
    x: &Tensor<D>,
    [weight, bias]: [&Tensor<1>; 2],
    given: Option<[&Tensor<1>; 2]>,
    epsilon: f32,
    Epilogue { shortcut, has_relu }: &Epilogue<D>,
) -> Option<(Tensor<D>, Statistics)> {
    let (shape, added) = (x.dims(), shortcut.as_ref().map_or_else(|| Some(Input::zeros(1)), Input::new)?);
    let inputs = [Input::new(x)?, Input::new(weight)?, Input::new(bias)?, added];
    let x = inputs[0].values_in(Order::ChannelsLast);
    let [mean, variance] = match given {
        Some([mean, variance]) => [Input::new(mean)?, Input::new(variance)?].map(|it| it.values().to_vec()),
        None => batch_statistics(x.floats(), shape[1]),
    };
    let statistics = Statistics { mean: tensor(&mean), variance: tensor(&variance) };
    let inverse: Vec<_> = variance.iter().map(|variance| (variance + epsilon).sqrt().recip()).collect();
    let gain =
        inputs[1].values().to_vec().iter().zip(&inverse).map(|(weight, inverse)| weight * inverse).collect();
    let norm = BatchNorm { mean, inverse, gain, is_of_batch: given.is_none() };

    let shortcut = shortcut.as_ref().map(|_| inputs[3].values_in(Order::ChannelsLast));
    let output = norm.forward(&x, &inputs[2].values().to_vec(), shortcut.as_ref(), *has_relu);
    let wanted = inputs.each_ref().map(|input| input.wants_gradient);
    let x = (wanted[1] || wanted[0] && norm.is_of_batch).then_some(x);
    let rectified = has_relu.then(|| output.clone());
    let output =
        record(inputs, (output, shape), move |gradient| norm.backward(gradient, x, rectified, wanted));
    Some((output, statistics))
}

fn tensor(values: &[f32]) -> Tensor<1> {
    Tensor::from_data(TensorData::from(values), (&Device::flex(), DType::F32))
}

/// Two passes, because the mean of the squares loses the variance of a channel that is far from 0.
fn batch_statistics(x: Floats, channels: usize) -> [Vec<f32>; 2] {
    let count = (x.len() / channels) as f32;
    let divide = |sums: Vec<f32>| Vec::from_iter(sums.into_iter().map(|sum| sum / count));
    let mean = divide(sum_of_rows(x, channels));
    let squares = sum_over_rows(
        [x],
        [channels, channels],
        #[inline(always)]
        |sums, [row]| {
            for ((sum, x), mean) in sums.iter_mut().zip(row).zip(&mean) {
                *sum += (x - mean) * (x - mean);
            }
        },
    );
    [mean, divide(squares)]
}

/// A number of each kind for each channel.
struct BatchNorm {
    mean: Vec<f32>,
    /// One over the deviation.
    inverse: Vec<f32>,
    /// The weight over the deviation.
    gain: Vec<f32>,
    is_of_batch: bool,
}

impl BatchNorm {
    fn forward(&self, x: &Values, bias: &[f32], shortcut: Option<&Values>, has_relu: bool) -> Values {
        let (has_shortcut, floor) = (shortcut.is_some(), if has_relu { 0.0 } else { f32::NEG_INFINITY });
        map_rows(
            [x, shortcut.unwrap_or(x)],
            [&self.mean, &self.gain, bias],
            #[inline(always)]
            move |[x, shortcut], [mean, gain, bias]| {
                let sum = (x - mean) * gain + bias + if has_shortcut { shortcut } else { 0.0 };
                // Unlike `max`, this keeps a NaN.
                if sum < floor { floor } else { sum }
            },
        )
    }

    fn backward(
        &self,
        mut gradient: Values,
        x: Option<Values>,
        rectified: Option<Values>,
        [wants_x, wants_weight, wants_bias, wants_shortcut]: [bool; 4],
    ) -> [Option<Values>; 4] {
        if let Some(output) = rectified {
            gradient = relu_backward(&gradient, &output);
        }
        let (channels, count) = (self.mean.len(), (gradient.floats().len() / self.mean.len()) as f32);
        let (for_weight, for_bias) = match &x {
            Some(x) => self.parameter_gradients(gradient.floats(), x.floats()),
            None if wants_bias => (Vec::new(), sum_of_rows(gradient.floats(), channels)),
            None => Default::default(),
        };
        let for_x = wants_x.then(|| match x.filter(|_| self.is_of_batch) {
            Some(x) => {
                let offset = Vec::from_iter(for_bias.iter().map(|sum| sum / count));
                let slope = Vec::from_iter(
                    for_weight.iter().zip(&self.inverse).map(|(sum, inverse)| sum * inverse / count),
                );
                map_rows(
                    [&gradient, &x],
                    [&self.mean, &self.gain, &offset, &slope],
                    #[inline(always)]
                    |[gradient, x], [mean, gain, offset, slope]| {
                        (gradient - offset - (x - mean) * slope) * gain
                    },
                )
            }
            None => map_rows(
                [&gradient],
                [&self.gain],
                #[inline(always)]
                |[gradient], [gain]| gradient * gain,
            ),
        });
        [
            for_x,
            wants_weight.then(|| Values::rounded(for_weight, DType::F32)),
            wants_bias.then(|| Values::rounded(for_bias, DType::F32)),
            wants_shortcut.then_some(gradient),
        ]
    }

    fn parameter_gradients(&self, gradient: Floats, x: Floats) -> (Vec<f32>, Vec<f32>) {
        let channels = self.mean.len();
        let mut for_weight = sum_over_rows(
            [gradient, x],
            [channels, 2 * channels],
            #[inline(always)]
            |sums, [gradient, x]| {
                let (for_weight, for_bias) = sums.split_at_mut(channels);
                for (((sum, gradient), x), mean) in for_weight.iter_mut().zip(gradient).zip(x).zip(&self.mean)
                {
                    *sum += gradient * (x - mean);
                }
                vector::add(for_bias, gradient);
            },
        );
        let for_bias = for_weight.split_off(channels);
        vector::multiply(&mut for_weight, &self.inverse);
        (for_weight, for_bias)
    }
}

/// `function` of the inputs' elements at each place, and of its channel's numbers.
fn map_rows<const N: usize, const M: usize>(
    inputs: [&Values; N],
    by_channel: [&[f32]; M],
    function: impl Fn([f32; N], [f32; M]) -> f32 + Sync + Copy,
) -> Values {
    let (inputs, channels) = (inputs.map(Values::floats), by_channel[0].len());
    let (length, mut output) =
        ((ELEMENTS_IN_TASK / 2).next_multiple_of(channels), Output::new(inputs[0].len(), inputs[0].dtype()));
    // Several rows at once, so that few channels still fill the vectors.
    let by_channel = by_channel.map(|numbers| numbers.repeat(256_usize.div_ceil(channels)));
    let width = by_channel[0].len();
    threads::map(output.chunks(length), |task, block| {
        let inputs = inputs.map(|input| input.chunk(task, length).widened());
        block.write(
            #[inline(always)]
            |output| {
                let function = function;
                for (row, output) in output.chunks_mut(width).enumerate() {
                    let (mut rows, mut numbers) = ([&[][..]; N], [&[][..]; M]);
                    for input in 0..N {
                        rows[input] = &inputs[input][row * width..][..output.len()];
                    }
                    for kind in 0..M {
                        numbers[kind] = &by_channel[kind][..output.len()];
                    }
                    for place in 0..output.len() {
                        output[place] = function(at(rows, place), at(numbers, place));
                    }
                }
            },
        );
    });
    Values::from(output).in_order(Order::ChannelsLast)
}
