//! Batch normalization. A plane is one channel of one item.

use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::graph::{Input, record};
use crate::ops::Statistics;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::uninit::UninitBuffer;
use crate::vector::{self, vectorized};

/// A task reads at least a cache line of each item.
const LEAST_RUN: usize = 16;

/// Without a `given` mean and variance it uses the batch's, and the gradient flows through them.
pub(crate) fn batch_norm<const D: usize>(
    x: &Tensor<D>,
    [weight, bias]: [&Tensor<1>; 2],
    given: Option<[&Tensor<1>; 2]>,
    epsilon: f32,
) -> Option<(Tensor<D>, Statistics)> {
    let (inputs, shape) = ([Input::new(x)?, Input::new(weight)?, Input::new(bias)?], x.dims());
    let layout = Layout { items: shape[0], channels: shape[1], plane: shape[2..].iter().product() };
    let [x, weight, bias] = inputs.each_ref().map(Input::values);
    let [wants_x, wants_weight, wants_bias] = inputs.each_ref().map(|input| input.wants_gradient);
    let [mean, variance] = match given {
        Some([mean, variance]) => [Input::new(mean)?, Input::new(variance)?].map(|it| it.values().to_vec()),
        None => layout.statistics(&x),
    };
    let statistics = Statistics { mean: tensor(&mean), variance: tensor(&variance) };
    let inverse: Vec<_> = variance.iter().map(|variance| (variance + epsilon).sqrt().recip()).collect();
    let gain: Vec<_> = weight.iter().zip(&inverse).map(|(weight, inverse)| weight * inverse).collect();
    let output = layout.map([&x, &x], |channel| {
        let (mean, gain, bias) = (mean[channel], gain[channel], bias[channel]);
        move |x, _| (x - mean) * gain + bias
    });

    let needs_both_sums = wants_x && given.is_none();
    let x = (wants_weight || needs_both_sums).then_some(x);
    let output = record(inputs, (output, shape), move |gradient| {
        let for_bias =
            (wants_bias || needs_both_sums).then(|| layout.sums([&gradient, &gradient], |_| |it, _| it));
        let for_weight = x.as_ref().map(|x| {
            layout.sums([&gradient, x], |channel| {
                let (mean, inverse) = (mean[channel], inverse[channel]);
                move |gradient, x| gradient * ((x - mean) * inverse)
            })
        });
        let for_x = wants_x.then(|| match (&x, &for_weight, &for_bias) {
            (Some(x), Some(for_weight), Some(for_bias)) if needs_both_sums => {
                layout.map([&gradient, x], |channel| {
                    let (mean, gain, offset) =
                        (mean[channel], gain[channel], for_bias[channel] / layout.count());
                    let slope = for_weight[channel] * inverse[channel] / layout.count();
                    move |gradient, x| (gradient - offset - (x - mean) * slope) * gain
                })
            }
            _ => layout.map([&gradient, &gradient], |channel| {
                let gain = gain[channel];
                move |gradient, _| gradient * gain
            }),
        });
        [for_x, for_weight, for_bias].map(|found| found.map(Into::into))
    });
    Some((output, statistics))
}

fn tensor(values: &[f32]) -> Tensor<1> {
    Tensor::from_data(TensorData::from(values), (&Device::flex(), DType::F32))
}

#[derive(Clone, Copy)]
struct Layout {
    items: usize,
    channels: usize,
    plane: usize,
}

impl Layout {
    /// The elements of one channel.
    fn count(self) -> f32 {
        (self.items * self.plane) as f32
    }

    /// Two passes, because the mean of the squares loses the variance of a channel that is far from 0.
    fn statistics(self, x: &[f32]) -> [Vec<f32>; 2] {
        let divide = |sums: Vec<f32>| Vec::from_iter(sums.into_iter().map(|sum| sum / self.count()));
        let mean = divide(self.sums([x, x], |_| |x, _| x));
        let variance = divide(self.sums([x, x], |channel| {
            let mean = mean[channel];
            move |x, _| (x - mean) * (x - mean)
        }));
        [mean, variance]
    }

    /// For each channel, the sum of its `term` over its pairs of elements. One task sums all of a channel.
    fn sums<F: Fn(f32, f32) -> f32>(
        self,
        [left, right]: [&[f32]; 2],
        term: impl Fn(usize) -> F + Sync,
    ) -> Vec<f32> {
        let Self { items, channels, plane } = self;
        let in_task = (ELEMENTS_IN_TASK / (items * plane)).max(LEAST_RUN.div_ceil(plane));
        let sums = threads::map((0..channels).step_by(in_task), |_, first| {
            let mut sums = vec![0.0; in_task.min(channels - first)];
            vectorized(
                #[inline(always)]
                || {
                    for item in 0..items {
                        for (channel, sum) in (first..).zip(&mut sums) {
                            let (start, term) = ((item * channels + channel) * plane, term(channel));
                            *sum += f64::from(match plane {
                                1 => term(left[start], right[start]),
                                _ => {
                                    vector::sum_of([&left[start..][..plane], &right[start..][..plane]], term)
                                }
                            });
                        }
                    }
                },
            );
            sums
        });
        sums.into_iter().flatten().map(|sum| sum as f32).collect()
    }

    /// Each channel's `function` of each of its pairs of elements.
    fn map<F: Fn(f32, f32) -> f32>(
        self,
        [left, right]: [&[f32]; 2],
        function: impl Fn(usize) -> F + Sync,
    ) -> Vec<f32> {
        let Self { channels, plane, .. } = self;
        let (planes, mut output) = (ELEMENTS_IN_TASK.div_ceil(plane), UninitBuffer::new(left.len()));
        let sources = left.chunks(planes * plane).zip(right.chunks(planes * plane));
        threads::map(output.parts(planes * plane).zip(sources), |task, (output, (left, right))| {
            let sources = left.chunks(plane).zip(right.chunks(plane));
            let channels = (0..channels).cycle().skip(task * planes % channels);
            vectorized(
                #[inline(always)]
                || {
                    for ((output, (left, right)), channel) in
                        output.zeroed().chunks_mut(plane).zip(sources).zip(channels)
                    {
                        let function = function(channel);
                        for ((output, &left), &right) in output.iter_mut().zip(left).zip(right) {
                            *output = function(left, right);
                        }
                    }
                },
            );
        });
        output.into_vec()
    }
}
