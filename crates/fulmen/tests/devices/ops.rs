//! Every operation of `fulmen::ops`, for a comparison of its portable path with the CPU's kernels.

use burn::tensor::ops::ConvOptions;
use fulmen::ops::{self, Attention, CrossEntropy};

use crate::probe::{Probe, see};

pub(crate) fn without_products(probe: &mut Probe) {
    let [batch, length, heads] = probe.sizes(2, 9);
    let width = 2 * probe.between(3, 40);
    let (x, other) =
        (probe.floats([batch, length, heads, width]), probe.floats([batch, length, heads, width]));
    let (weight, bias) = (probe.floats([width]), probe.floats([width]));
    see!(probe, [x, other, weight, bias];
        ops::relu(x), ops::gelu(x * 4.0), ops::gelu_tanh(x * 4.0), ops::swiglu(x, other),
        ops::rotary_embedding(x, 1e4), ops::layer_norm(x, weight, Some(bias), 1e-5), ops::rms_norm(x, weight, 1e-5),
    );

    let (scale, shift) = (probe.floats([length]), probe.floats([length]));
    let (normalized, statistics) = ops::batch_norm(x.clone(), scale.clone(), shift.clone(), 1e-5);
    see!(probe, [x, other, scale, shift, statistics];
        normalized, statistics.mean, statistics.variance,
        ops::batch_norm_with(other, scale, shift, statistics, 1e-5),
        // Away from 0, where rounding would decide whether a gradient passes.
        ops::batch_norm_relu(x, Some(other.sign() * 4.0), scale, shift, None, 1e-5).0,
    );

    let (table, tokens) = (probe.floats([11, width]), probe.integers([batch, length], 11));
    see!(probe, []; ops::embedding(table, tokens, Some(0)));
}

/// The sizes are multiples of 16, for which a GPU has its fastest kernels.
pub(crate) fn with_products(probe: &mut Probe) {
    let [length, inputs, outputs] = probe.sizes(2, 5).map(|size| 16 * size);
    let (x, weight, bias) =
        (probe.floats([2, length, inputs]), probe.floats([inputs, outputs]), probe.floats([outputs]));
    let targets = probe.integers([2 * length], outputs);
    let options = CrossEntropy::default().ignore_index(3).label_smoothing(0.1);
    see!(probe, [x, weight, bias];
        ops::linear(x, weight, Some(bias)),
        ops::linear_cross_entropy(x.flatten(0, 1), weight, Some(bias), targets, options).mean,
    );

    let [query, key, value] = [4, 2, 2].map(|heads| probe.floats([2, length, heads, 32]));
    let padding = probe.mask([2, length]);
    see!(probe, []; ops::attention(query, key, value, Attention::default().causal().padding(padding)));

    let (images, filters, bias) =
        (probe.floats([2, 16, 9, 12]), probe.floats([32, 16, 3, 3]), probe.floats([32]));
    let options = ConvOptions::new(probe.sizes(1, 2), [1; 2], [1; 2], 1);
    see!(probe, []; ops::conv2d(images, filters, Some(bias), options));
}
