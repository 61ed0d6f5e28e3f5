//! Batch normalization, with the sum and the ReLU that may follow it.

use burn::tensor::{DType, Device, Tensor, TensorData};

use super::activation::relu_backward;
use super::channels::Channels;
use crate::floats::Floats;
use crate::graph::{Input, record};
use crate::ops::Statistics;
use crate::values::Values;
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
    let order = inputs[0].order();
    let (x, channels) = (inputs[0].values_in(order), Channels::new(&shape, order));
    let [mean, variance] = match given {
        Some([mean, variance]) => [Input::new(mean)?, Input::new(variance)?].map(|it| it.values().to_vec()),
        None => batch_statistics(x.floats(), channels),
    };
    let statistics = Statistics { mean: tensor(&mean), variance: tensor(&variance) };
    let inverse: Vec<_> = variance.iter().map(|variance| (variance + epsilon).sqrt().recip()).collect();
    let gain =
        inputs[1].values().to_vec().iter().zip(&inverse).map(|(weight, inverse)| weight * inverse).collect();
    let norm = BatchNorm { channels, mean, inverse, gain, is_of_batch: given.is_none() };

    let shortcut = shortcut.as_ref().map(|_| inputs[3].values_in(order));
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
fn batch_statistics(x: Floats, channels: Channels) -> [Vec<f32>; 2] {
    let count = (x.len() / channels.count) as f32;
    let divide = |sums: Vec<f32>| Vec::from_iter(sums.into_iter().map(|sum| sum / count));
    let mean = divide(channels.sum_of(x));
    let squares = channels.sums(
        [x],
        [&mean],
        #[inline(always)]
        |[x], [mean]| (x - mean) * (x - mean),
    );
    [mean, divide(squares)]
}

/// Each vector has a number for each channel.
struct BatchNorm {
    channels: Channels,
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
        self.channels.map(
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
        let (channels, count) = (self.channels, (gradient.floats().len() / self.channels.count) as f32);
        let mut for_weight = x.as_ref().map_or_else(Vec::new, |x| {
            let inputs = [gradient.floats(), x.floats()];
            channels.sums(
                inputs,
                [&self.mean],
                #[inline(always)]
                |[gradient, x], [mean]| gradient * (x - mean),
            )
        });
        vector::multiply(&mut for_weight, &self.inverse);
        let needs_sum = wants_bias || wants_x && self.is_of_batch;
        let for_bias = if needs_sum { channels.sum_of(gradient.floats()) } else { Vec::new() };
        let for_x = wants_x.then(|| match x.filter(|_| self.is_of_batch) {
            Some(x) => {
                let offset = Vec::from_iter(for_bias.iter().map(|sum| sum / count));
                let slope = Vec::from_iter(
                    for_weight.iter().zip(&self.inverse).map(|(sum, inverse)| sum * inverse / count),
                );
                self.channels.map(
                    [&gradient, &x],
                    [&self.mean, &self.gain, &offset, &slope],
                    #[inline(always)]
                    |[gradient, x], [mean, gain, offset, slope]| {
                        (gradient - offset - (x - mean) * slope) * gain
                    },
                )
            }
            None => self.channels.map(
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
}
