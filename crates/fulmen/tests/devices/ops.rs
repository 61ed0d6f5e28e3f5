//! Every operation of `fulmen::ops`, against the CPU's kernels.

use burn::module::Module;
use burn::nn::attention::MultiHeadAttentionConfig;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{Bool, FloatDType, Tensor};
use fulmen::kernels::{Sequences, Tuned};
use fulmen::ops::{self, Attention, CrossEntropy, Weight};

use super::probe::{Comparison, Probe, see};

pub(crate) fn assert_match(operations: fn(&mut Probe), dtype: FloatDType) {
    let comparison = Comparison { cases: 2, dtype, has_gradients: true, operations };
    super::with_device(move |device| comparison.assert_on(device));
}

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
    let (plain, hides_a_row) = (Attention::default(), hiding_a_row(probe, &padding));
    // cuDNN has another call for each.
    see!(probe, [query, key, value, plain];
        ops::attention(query, key, value, plain.causal().padding(padding)),
        ops::attention(query, key, value, plain.causal()),
        ops::attention(query, key, value, plain.padding(hides_a_row)),
        ops::attention(query.narrow(1, 0, 16), key, value, plain),
    );

    let (images, filters, bias) =
        (probe.floats([2, 16, 9, 12]), probe.floats([32, 16, 3, 3]), probe.floats([32]));
    let options = ConvOptions::new(probe.sizes(1, 2), [1; 2], [1; 2], 1);
    see!(probe, []; ops::conv2d(images, filters, Some(bias), options));
}

/// The same `padding` for the first of two items, and none but padding in the second.
fn hiding_a_row(probe: &mut Probe, padding: &Tensor<2, Bool>) -> Tensor<2, Bool> {
    let all = probe.integers([1, padding.dims()[1]], 1).equal_scalar(0);
    Tensor::cat(vec![padding.clone().narrow(0, 0, 1), all], 0)
}

/// The lengths are no multiples of a kernel's tiles.
pub(crate) fn attentions(probe: &mut Probe) {
    let ([short, more], size) = (probe.sizes(3, 40), probe.between(1, 20));
    let [long, few] = [short + more, short].map(|length| probe.floats([2, length, 3, size]) * 3.0);
    let [keys, values] = [(); 2].map(|()| probe.floats([2, short + more, 1, size]));
    let (padding, plain) = (probe.mask([2, short + more]), Attention::default());
    let hides_a_row = hiding_a_row(probe, &padding);
    see!(probe, [long, few, keys, values, plain, padding, hides_a_row];
        ops::attention(few, keys, values, plain.scale(0.3)),
        ops::attention(few, long.clone(), long * 0.5, plain.causal()),
        ops::attention(long, few.clone(), few * 0.5, plain.causal()),
        ops::attention(long, keys, values, plain.padding(hides_a_row)),
    );

    // burn's layer spreads a query that sees no key over all of them.
    let layer = MultiHeadAttentionConfig::new(3 * size, 3).with_dropout(0.0).init(&probe.device).map(probe);
    see!(probe, [long, hides_a_row]; layer.tuned(Sequences::new(long.flatten(2, 3) / 30.0).padded(hides_a_row)));
}

pub(crate) fn losses(probe: &mut Probe) {
    let [rows, inputs, classes] = [probe.between(1, 70), probe.between(1, 9), probe.between(2, 700)];
    let (x, tied, bias) =
        (probe.floats([rows, inputs]), probe.floats([classes, inputs]), probe.floats([classes]));
    let (targets, plain) = (probe.integers([rows], classes), CrossEntropy::default());
    let some = targets.clone().mask_fill(probe.mask([rows]), -100);
    let loss = |x, bias, targets, options| {
        ops::linear_cross_entropy(x, Weight::from(tied.clone()).transposed(), bias, targets, options).mean
    };
    see!(probe, [x, tied, bias, targets, some];
        loss(x * 9.0, None, targets, plain), loss(x, Some(bias), some, plain.ignore_index(-100).label_smoothing(0.2)),
        ops::linear(x, Weight::from(tied).transposed(), None),
    );
}
