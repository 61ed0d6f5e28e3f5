//! Batch normalization with the statistics of all devices.

use burn::tensor::Tensor;
use fulmen_autodiff::internal::{record_unary, synchronize_batch_norm};

use super::accumulator;
use super::batch_norm::{Normalized, Statistics, on_this_device};
use crate::cpu::Epilogue;

/// The kernel takes the shared statistics as constants. Their gradient flows through its weight and bias, which
/// are multiplied by a 1 and added to a 0 that depend on them.
pub(super) fn synchronized<const D: usize>(
    x: Tensor<D>,
    [weight, bias]: [Tensor<1>; 2],
    epsilon: f64,
    epilogue: Epilogue<D>,
) -> Normalized<D> {
    let (channels, own) = (x.dims()[1], moments(x.clone()));
    let count = Tensor::full([1], count(&x), (&own.device(), own.dtype()));
    let all = synchronize_batch_norm(Tensor::cat(vec![own, count], 0).unsqueeze());

    let [means, variances] = [0, channels].map(|start| all.clone().narrow(1, start, channels));
    let counts = all.narrow(1, 2 * channels, 1).detach();
    let total = counts.clone().sum();
    let average = |values: Tensor<2>| (values * (counts.clone() / total.clone().unsqueeze())).sum_dim(0);
    let mean = average(means.clone());
    let variance: Tensor<1> = average(variances + (means - mean.clone()).square()).reshape([channels]);
    let (mean, deviation) = (mean.reshape([channels]), (variance.clone() + epsilon).sqrt());

    let bias = bias + weight.clone() * (mean.clone().detach() - mean.clone()) / deviation.clone();
    let weight = weight * (deviation.clone().detach() / deviation);
    let given = [mean, variance].map(Tensor::without_autodiff);
    let (output, statistics) = on_this_device(x, [weight, bias], Some(given), epsilon, epilogue);
    Normalized { output, statistics, shared_count: Some(total.without_autodiff()) }
}

fn count<const D: usize>(x: &Tensor<D>) -> f64 {
    (x.shape().num_elements() / x.dims()[1]) as f64
}

/// Each channel's mean, and then each one's variance, with a gradient.
fn moments<const D: usize>(x: Tensor<D>) -> Tensor<1> {
    let (values, channels, count) = (x.clone().without_autodiff(), x.dims()[1], count(&x));
    let ones = Tensor::ones([channels], (&values.device(), accumulator(x.dtype())));
    let plain = || Epilogue { shortcut: None, has_relu: false };
    let Statistics { mean, variance } =
        on_this_device(values.clone(), [ones.clone(), ones.clone()], None, 1.0, plain()).1;
    let both = Tensor::cat(vec![mean.clone(), variance], 0);
    if !x.is_autodiff() || !x.is_tracked() {
        return both;
    }
    record_unary(x, both, move |gradient| {
        // It is `slope · (x - mean) + offset`, which is what batch norm computes with a variance of 1.
        let [offset, slope] = [0, channels].map(|start| gradient.clone().narrow(0, start, channels) / count);
        on_this_device(values, [slope * 2.0, offset], Some([mean, ones]), 0.0, plain()).0
    })
}
