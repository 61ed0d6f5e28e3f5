//! Each lowered operation against Flex, forward and backward, on seeded shapes and settings.

use burn::nn::loss::{
    BinaryCrossEntropyLossConfig, CrossEntropyLossConfig, HuberLossConfig, MseLoss, Reduction,
};
use burn::nn::{BatchNormConfig, GroupNormConfig, GruConfig, LstmConfig, RmsNormConfig};
use burn::optim::{
    AdaGradConfig, AdamConfig, AdamWConfig, DynOptimizer, LambConfig, LionConfig, RmsPropConfig, SgdConfig,
};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::FloatDType::{BF16, F32};
use burn::tensor::IndexingUpdateOp::{Add, Assign, Max, Min, Mul};
use burn::tensor::activation::*;
use burn::tensor::module::*;
use burn::tensor::ops::{
    AttentionModuleOptions, AvgPoolOptions, ConvOptions, ConvTransposeOptions, MaxPoolOptions, PadMode,
};

use crate::devices::probe::{Comparison, Probe, see};
use crate::devices::with_device;

macro_rules! families {
    ($($test:ident: $cases:literal of $operations:ident in $dtype:ident, gradients: $has_gradients:literal;)*) => {$(
        #[test]
        fn $test() {
            let comparison = Comparison {
                cases: $cases,
                dtype: $dtype,
                has_gradients: $has_gradients,
                operations: $operations,
            };
            with_device(move |xla| comparison.assert_on(xla));
        }
    )*};
}

families! {
    arithmetic_matches_flex: 4 of arithmetic in F32, gradients: true;
    functions_match_flex: 2 of functions in F32, gradients: true;
    activations_match_flex: 4 of activations in F32, gradients: true;
    comparisons_and_logic_match_flex: 3 of logic in F32, gradients: false;
    integer_arithmetic_matches_flex: 3 of integers in F32, gradients: false;
    reductions_match_flex: 6 of reductions in F32, gradients: true;
    rearrangements_match_flex: 8 of rearrangements in F32, gradients: true;
    indexing_matches_flex: 6 of indexing in F32, gradients: true;
    convolutions_match_flex: 10 of convolutions in F32, gradients: true;
    pooling_matches_flex: 12 of pooling in F32, gradients: true;
    dense_layers_match_flex: 8 of dense_layers in F32, gradients: true;
    modules_and_losses_match_flex: 2 of modules in F32, gradients: true;
    optimizers_match_flex: 1 of optimizers in F32, gradients: false;
    activations_match_flex_in_bf16: 2 of activations in BF16, gradients: true;
    convolutions_match_flex_in_bf16: 2 of convolutions in BF16, gradients: true;
    dense_layers_match_flex_in_bf16: 2 of dense_layers in BF16, gradients: true;
}

fn arithmetic(p: &mut Probe) {
    let [a, b, c, d] = p.sizes(1, 5);
    let (x, y, row, other) =
        (p.floats([a, b, c]), p.floats([a, b, c]) + 2.0, p.floats([1, b, 1]), p.floats([a, c, d]));
    let (shared, powers) = (p.floats([1, c, d]), p.integers([a, b, c], 4));
    see!(p, [x, y, row, other, shared, powers];
        x + row, row - y, x * row, x / y, x.remainder(y), y.powf(x), y.powi(powers.float()), x.hypot(y), x.atan2(y),
        x + 0.3, x - 0.3, x * 0.3, x / 0.3, x.remainder_scalar(-0.3), y.powf_scalar(1.7), x.powi_scalar(5), x.square(),
        -x, x.abs(), x.sign(), y.recip(), x.clamp(-0.2, 0.4), x.clamp_min(0.1), x.clamp_max(0.1),
        x.matmul(other), x.matmul(shared), shared.transpose().matmul(x.transpose()),
        x.matmul(other).sum_dim(0), x.matmul(other).sum_dim(1), x.matmul(shared).sum_dim(0),
        x.full_like(2.5), x.zeros_like(), x.ones_like(), x.cast(BF16),
    );
}

fn functions(p: &mut Probe) {
    let shape = p.sizes::<2>(2, 9);
    let (x, y) = (p.floats(shape), p.floats(shape) + 2.5);
    see!(p, [x, y];
        x.exp(), y.log(), y.log1p(), y.sqrt(), x.erf(), x.cos(), x.sin(), x.tan(), x.cosh(), x.sinh(), x.tanh(),
        x.acos(), x.asin(), x.atan(), y.acosh(), x.asinh(), x.atanh(),
        ((x * 8.0).round() / 2.0).round(), (x * 3.0).floor(), (x * 3.0).ceil(), (x * 3.0).trunc(),
    );
}

fn activations(p: &mut Probe) {
    let (shape, axis) = (p.sizes::<3>(1, 6), p.between(0, 2));
    let (x, slopes) = (p.floats(shape) * 4.0, p.floats([shape[1]]));
    see!(p, [x, slopes];
        relu(x), leaky_relu(x, 0.1), prelu(x, slopes), gelu(x), sigmoid(x), hard_sigmoid(x, 0.2, 0.5), log_sigmoid(x),
        silu(x), softmax(x, axis), softmin(x, axis), log_softmax(x, axis),
    );
}

fn logic(p: &mut Probe) {
    let (shape, axis) = (p.sizes::<2>(2, 6), p.between(0, 1));
    let (x, y, one, other) =
        (p.integers(shape, 3).float(), p.integers(shape, 3).float(), p.mask(shape), p.mask(shape));
    see!(p, [x, y, one, other];
        x.equal(y), x.not_equal(y), x.greater(y), x.greater_equal(y), x.lower(y), x.lower_equal(y),
        x.equal_scalar(1), x.not_equal_scalar(1), x.greater_scalar(1), x.greater_equal_scalar(1), x.lower_scalar(1),
        x.lower_equal_scalar(1), (x / y).is_nan(), (x / y).is_inf(), x.bool(),
        one.bool_not(), one.bool_and(other), one.bool_or(other), one.bool_xor(other), one.equal(other), one.int(),
        one.any(), one.all(), one.any_dim(axis), one.all_dim(axis), x.any(), x.all_dim(axis), one.transpose(),
        Tensor::<2, Bool>::tril_mask(shape, 0, &x.device()), x.triu(1), x.argmax(axis), x.argmin(axis),
    );
}

fn integers(p: &mut Probe) {
    let (shape, axis) = (p.sizes::<2>(2, 6), p.between(0, 1));
    let (x, y, z) = (p.integers(shape, 60) - 30, p.integers(shape, 5) + 1, p.floats(shape) * 9.0);
    see!(p, [x, y, z];
        x + y, x - y, x * y, x / y, x.remainder(y), x + 3, x - 3, x * 3, x / 3, x.remainder_scalar(7), -x, x.abs(), x.sign(),
        x.clamp(-4, 9), y.powi_scalar(3), x.sum(), x.max_dim(axis), x.cumsum(axis), x.matmul(y.transpose()), z.int(),
        y.one_hot::<3>(6),
        x.bitwise_not(), x.bitwise_and(y), x.bitwise_or(y), x.bitwise_xor(y), x.bitwise_left_shift(y), x.bitwise_right_shift(y),
        x.bitwise_and_scalar(6), x.bitwise_or_scalar(6), x.bitwise_xor_scalar(6), x.bitwise_left_shift_scalar(2),
        x.bitwise_right_shift_scalar(2),
    );
}

fn reductions(p: &mut Probe) {
    let (shape, axis) = (p.sizes::<3>(1, 5), p.between(0, 2));
    let (x, y) = (p.floats(shape), p.floats(shape) * 0.1 + 1.0);
    see!(p, [x, y];
        x.sum(), x.mean(), y.prod(), x.max(), x.min(), x.max_abs(), x.sum_dim(axis), x.sum_dims(&[0, 2]), x.mean_dim(axis),
        y.prod_dim(axis), x.max_dim(axis), x.min_dim(axis), x.max_abs_dim(axis), x.var_bias(axis),
        x.max_dim_with_indices(axis).0, x.max_dim_with_indices(axis).1, x.min_dim_with_indices(axis).1,
        x.cumsum(axis), y.cumprod(axis), x.cummax(axis), x.cummin(axis),
    );
}

fn rearrangements(p: &mut Probe) {
    let (shape @ [a, b, c], axis, step) = (p.sizes(4, 7), p.between(0, 2), p.between(1, 3) as isize);
    let (x, row, margins) = (p.floats(shape), p.floats([1, b, 1]), p.sizes::<4>(0, 3));
    let [top, bottom, left, right] = margins;
    let (forward, backward) = (s![1..;step, .., ..-1;2], s![.., 1..;-step]);
    let parts = [x.clone().slice(forward).dims(), x.clone().slice(backward).dims()];
    let (one, other, block) = (p.floats(parts[0]), p.floats(parts[1]), p.floats([2, b, 1]));
    see!(p, [x, row, one, other, block];
        x.reshape([c, a * b]), x.swap_dims(0, axis), x.permute([2, 0, 1]), x.flip([axis as isize]), row.expand([2, a, b, c]),
        x.repeat_dim(axis, 3), Tensor::cat(vec![x.clone(), x * 2.0], axis), x.unfold::<4, _>(axis, 3, step as usize),
        x.slice(forward), x.slice(backward), x.slice_assign(forward, one), x.slice_assign(backward, other),
        x.slice_assign(s![1..3, .., 2..3], block), x.pad([(top, bottom), (left, right)], PadMode::Constant(0.5)),
        x.pad([(top, bottom), (left, right)], PadMode::Reflect), x.pad([(top, bottom), (left, right)], PadMode::Edge),
    );
}

fn indexing(p: &mut Probe) {
    let (shape, axis, count) = (p.sizes::<3>(2, 5), p.between(0, 2), p.between(1, 7));
    let mut picked = shape;
    picked[axis] = count;
    let (x, y, values, mask) = (p.floats(shape), p.floats(shape), p.floats(picked), p.mask(shape));
    let (list, each) = (p.integers([count], shape[axis]), p.integers(picked, shape[axis]));
    let (table, words) = (p.floats([shape[0], 6]), p.integers([3, count], shape[0]));
    see!(p, [x, y, values, mask, list, each, table, words];
        x.select(axis, list), x.select_assign(axis, list, values, Add), x.gather(axis, each),
        x.scatter(axis, each, values, Add), x.mask_where(mask, y), x.mask_fill(mask, -2.0), embedding(table, words),
    );
    // With an index that repeats, `Assign` could keep either value.
    let (first, once) = (values.narrow(axis, 0, 1), each.narrow(axis, 0, 1));
    for update in [Assign, Mul, Min, Max] {
        see!(p, [x, first, once]; x.scatter(axis, once, first, update));
    }
}

fn convolutions(p: &mut Probe) {
    macro_rules! over {
        ($axes:literal, $plain:ident, $transposed:ident) => {
            let ([items, from, to], groups) = (p.sizes(1, 3), p.between(1, 2));
            let [size, kernel, stride, dilation, padding] = [(5, 7), (1, 3), (1, 3), (1, 2), (0, 2)].map(|(least, most)| p.sizes::<$axes>(least, most));
            let shape = |first: [usize; 2], rest: [usize; $axes]| -> [usize; $axes + 2] { [&first[..], &rest].concat().try_into().unwrap() };
            let (x, bias) = (p.floats(shape([items, from * groups], size)), p.floats([to * groups]));
            let (weight, mirrored) = (p.floats(shape([to * groups, from], kernel)), p.floats(shape([from * groups, to], kernel)));
            let beyond = stride.map(|stride| p.between(0, stride - 1));
            see!(p, [x, weight, mirrored, bias];
                $plain(x, weight, Some(bias), ConvOptions::new(stride, padding, dilation, groups)),
                $transposed(x, mirrored, Some(bias), ConvTransposeOptions::new(stride, padding, beyond, dilation, groups)),
            );
        };
    }
    over!(1, conv1d, conv_transpose1d);
    over!(2, conv2d, conv_transpose2d);
    over!(3, conv3d, conv_transpose3d);
    let (x, weight) = (p.floats([2, 2, 5, 6]), p.floats([3, 2, 2, 4]));
    see!(p, [x, weight]; conv2d(x, weight, None, ConvOptions::new_with_padding([1, 2], [(0, 1), (1, 2)], [1, 1], 1)));
}

fn pooling(p: &mut Probe) {
    macro_rules! over {
        ($axes:literal, $max:ident, $with_indices:ident, $mean:ident) => {
            let [size, kernel, stride, dilation, padding] = [(5, 9), (2, 3), (1, 3), (1, 2), (0, 1)].map(|(least, most)| p.sizes::<$axes>(least, most));
            let x = p.floats::<{ $axes + 2 }>([&[2, 3][..], &size].concat().try_into().unwrap());
            let (ceils, counts_padding) = (p.coin(), p.coin());
            let max = MaxPoolOptions::new(kernel).with_stride(stride).with_padding(padding).with_dilation(dilation).with_ceil_mode(ceils);
            let mean = AvgPoolOptions::new(kernel).with_stride(stride).with_padding(padding).with_count_include_pad(counts_padding).with_ceil_mode(ceils);
            see!(p, [x, max, mean]; $max(x, max), $max(relu(x), max), $with_indices(x, max).1, $mean(x, mean));
        };
    }
    over!(1, max_pool1d, max_pool1d_with_indices, avg_pool1d);
    over!(2, max_pool2d, max_pool2d_with_indices, avg_pool2d);
    let ([a, b, c], to) = (p.sizes(2, 7), p.sizes::<3>(1, 5));
    let (line, image, volume) = (p.floats([2, 2, a]), p.floats([2, 2, a, b]), p.floats([1, 2, a, b, c]));
    see!(p, [line, image, volume];
        adaptive_avg_pool1d(line, to[0]), adaptive_avg_pool2d(image, [to[0], to[1]]), adaptive_avg_pool3d(volume, to),
    );
}

fn dense_layers(p: &mut Probe) {
    let [items, rows, from, to, keys] = p.sizes(3, 7);
    let (x, weight, bias) = (p.floats([items, rows, from]), p.floats([from, to]), p.floats([to]));
    let [gamma, beta] = [(); 2].map(|()| p.floats([from]));
    let [scale, shift, mean, variance] = [0.0, 0.0, 0.0, 1.5].map(|offset| p.floats([rows]) + offset);
    see!(p, [x, weight, bias, gamma, beta, scale, shift, mean, variance];
        linear(x, weight, Some(bias)), linear(x, weight, None), layer_norm(x, gamma, Some(beta), 1e-3),
        batch_norm(x, scale, shift, mean, variance, 1e-3),
    );
    let (query, key, value) =
        (p.floats([items, 2, rows, from]), p.floats([items, 2, keys, from]), p.floats([items, 2, keys, to]));
    let (mask, bias) = (p.mask([items, 2, rows, keys]), p.floats([items, 2, rows, keys]));
    let (mask, bias) = (p.coin().then_some(mask), p.coin().then_some(bias));
    let options = AttentionModuleOptions {
        scale: p.coin().then_some(0.7),
        softcap: p.coin().then_some(2.0),
        is_causal: p.coin(),
    };
    see!(p, [query, key, value, mask, bias]; attention(query, key, value, mask, bias, options));
}

fn modules(p: &mut Probe) {
    let ([items, length], device) = (p.sizes(3, 5), p.device.clone());
    let (x, logits, goal) = (p.floats([items, 4, length]), p.floats([items, 5]) * 3.0, p.floats([items, 5]));
    let (classes, truths) = (p.integers([items], 5), p.integers([items, 5], 2));
    let smoothed = CrossEntropyLossConfig::new()
        .with_smoothing(Some(0.1))
        .with_weights(Some(vec![1.0, 2.0, 0.5, 1.0, 3.0]));
    see!(p, [x, logits, goal, classes, truths];
        LstmConfig::new(length, 3, true).init(&device).map(p).forward(x, None).0,
        GruConfig::new(length, 3, true).init(&device).map(p).forward(x, None),
        BatchNormConfig::new(4).init(&device).forward(x),
        GroupNormConfig::new(2, 4).init(&device).map(p).forward(x),
        RmsNormConfig::new(length).init(&device).map(p).forward(x),
        CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![4])).init(&device).forward(logits, classes),
        smoothed.init(&device).forward(logits, classes),
        BinaryCrossEntropyLossConfig::new().with_logits(true).init(&device).forward(logits, truths),
        HuberLossConfig::new(0.5).init().forward(logits, goal, Reduction::Mean),
        MseLoss::new().forward(logits, goal, Reduction::Sum),
    );
}

fn optimizers(p: &mut Probe) {
    let all: [(_, Box<dyn DynOptimizer>); _] = [
        ("SGD", Box::new(SgdConfig::new().build())),
        ("Adam", Box::new(AdamConfig::new().with_amsgrad(true).build())),
        ("AdamW", Box::new(AdamWConfig::new().build())),
        ("AdaGrad", Box::new(AdaGradConfig::new().build())),
        ("RMSProp", Box::new(RmsPropConfig::new().build())),
        ("LAMB", Box::new(LambConfig::new().build())),
        ("Lion", Box::new(LionConfig::new().build())),
    ];
    for (name, optimizer) in all {
        let (mut weight, mut state) = (p.floats([3, 4]).into_bridge(), None);
        for _ in 0..3 {
            (weight, state) = optimizer.step_dyn(2, 0.05, weight, p.floats([3, 4]).into_bridge(), state);
        }
        p.note(name, Tensor::<2>::from_bridge(weight));
    }
}

#[test]
fn random_tensors_follow_their_distribution_and_their_seed() {
    const COUNT: usize = 40_000;
    with_device(|device| {
        let floats = |distribution| Tensor::<1>::random([COUNT], distribution, device);
        let integers = Tensor::<1, Int>::random([COUNT], Distribution::Uniform(-3.0, 7.0), device).float();
        let expectations = [
            (floats(Distribution::Default), 0.5, 1.0 / 12.0, 0.0..1.0),
            (floats(Distribution::Uniform(-2.0, 4.0)), 1.0, 3.0, -2.0..4.0),
            (floats(Distribution::Bernoulli(0.2)), 0.2, 0.16, 0.0..1.1),
            (floats(Distribution::Normal(3.0, 2.0)), 3.0, 4.0, -9.0..15.0),
            (integers, 1.5, 8.25, -3.0..7.0),
        ];
        for (draws, mean, variance, range) in expectations {
            let draws = draws.try_into_vec_as::<f64>().unwrap();
            let found = draws.iter().sum::<f64>() / COUNT as f64;
            let spread = draws.iter().map(|draw| (draw - found).powi(2)).sum::<f64>() / COUNT as f64;
            assert!((found - mean).abs() < 4.0 * f64::sqrt(variance / COUNT as f64), "{found} is not {mean}");
            assert!((spread / variance - 1.0).abs() < 0.04, "{spread} is not {variance}");
            assert!(draws.iter().all(|draw| range.contains(draw)));
        }
        let [one, again, other] = [1, 1, 2].map(|seed| {
            device.seed(seed);
            [(); 2].map(|()| floats(Distribution::Default).try_into_vec_as::<f32>().unwrap())
        });
        assert!(one == again && one[0] != one[1] && one[0] != other[0]);
    });
}
