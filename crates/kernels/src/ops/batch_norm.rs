//! Batch normalization.

use burn::tensor::{Tensor, module};

use super::{accumulator, convert};
use crate::cpu;

/// A mean and a variance for each channel. They are constants, through which no gradient flows.
#[derive(Clone, Debug)]
pub struct Statistics {
    /// Each channel's mean.
    pub mean: Tensor<1>,
    /// Each channel's variance.
    pub variance: Tensor<1>,
}

/// Normalizes each channel, which is axis 1, with its own statistics over all other axes, and returns those too.
///
/// The variance is the biased one. The statistics have no autodiff, and are f32 when `x` has 16 bits.
#[track_caller]
pub fn batch_norm<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<1>,
    bias: Tensor<1>,
    epsilon: f64,
) -> (Tensor<D>, Statistics) {
    check("batch_norm", &x.dims(), &[("weight", &weight), ("bias", &bias)]);
    let (dtype, wide) = (x.dtype(), accumulator(x.dtype()));
    let [weight, bias] = [weight, bias].map(|parameter| convert(parameter, wide));
    cpu::batch_norm(&x, [&weight, &bias], None, epsilon as f32).unwrap_or_else(|| {
        let found = module::batch_norm_train(x.cast(wide), weight, bias, epsilon);
        let [mean, variance] = [found.mean, found.variance].map(Tensor::without_autodiff);
        (found.output.cast(dtype), Statistics { mean, variance })
    })
}

/// Normalizes each channel, which is axis 1, with the given statistics. They may have any float type.
#[track_caller]
pub fn batch_norm_with<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<1>,
    bias: Tensor<1>,
    statistics: Statistics,
    epsilon: f64,
) -> Tensor<D> {
    let Statistics { mean, variance } = statistics;
    let vectors = [("weight", &weight), ("bias", &bias), ("mean", &mean), ("variance", &variance)];
    check("batch_norm_with", &x.dims(), &vectors);
    let (dtype, wide) = (x.dtype(), accumulator(x.dtype()));
    let [weight, bias, mean, variance] =
        [weight, bias, mean.without_autodiff(), variance.without_autodiff()].map(|it| convert(it, wide));
    match cpu::batch_norm(&x, [&weight, &bias], Some([&mean, &variance]), epsilon as f32) {
        Some((output, _)) => output,
        None => module::batch_norm(x.cast(wide), weight, bias, mean, variance, epsilon).cast(dtype),
    }
}

#[track_caller]
fn check(op: &str, x: &[usize], vectors: &[(&str, &Tensor<1>)]) {
    for (name, vector) in vectors {
        let [length] = vector.dims();
        assert!(
            x.get(1) == Some(&length),
            "{op}: axis 1 of an input of shape {x:?} does not fit a {name} of shape [{length}]"
        );
    }
}
