//! What the operations say of arguments that do not fit.

use burn::prelude::*;
use burn::tensor::ops::ConvOptions;
use fulmen_kernels::ops::{self, Attention, CrossEntropy, Statistics, Weight};

use crate::harness::{assert_panics, device};
use crate::linear::adapted;

fn ones<const D: usize>(shape: [usize; D]) -> Tensor<D> {
    Tensor::ones(shape, &device())
}

#[test]
fn linear_maps() {
    assert_panics(&["linear:", "[2, 3]", "[4, 5]"], || ops::linear(ones([2, 3]), ones([4, 5]), None));
    let transposed = Weight::from(ones([3, 5])).transposed();
    assert_panics(&["linear:", "[2, 3]", "[5, 3]"], || ops::linear(ones([2, 3]), transposed, None));
    assert_panics(&["linear:", "[3, 5]", "[1]"], || ops::linear(ones([2, 3]), ones([3, 5]), Some(ones([1]))));
    let lora = adapted(ones([3, 5]), Some([ones([3, 2]), ones([2, 1])]), 1.0);
    assert_panics(&["linear:", "[2, 1]", "[3, 5]"], || ops::linear(ones([2, 3]), &lora, None));
    let loss = |x, targets| {
        let targets = Tensor::zeros([targets], &device());
        ops::linear_cross_entropy(ones(x), ones([3, 5]), None, targets, CrossEntropy::default())
    };
    assert_panics(&["linear_cross_entropy:", "[2, 4]", "[3, 5]"], || loss([2, 4], 2));
    assert_panics(&["linear_cross_entropy:", "[2, 3]", "[7]"], || loss([2, 3], 7));
    assert_panics(&["label smoothing", "1.5"], || CrossEntropy::default().label_smoothing(1.5));
}

#[test]
fn attention() {
    let attend = |key, value, options| ops::attention(ones([1, 2, 4, 8]), ones(key), ones(value), options);
    for [key, value] in
        [[[1, 2, 3, 8]; 2], [[2, 2, 4, 8]; 2], [[1, 2, 4, 7]; 2], [[1, 2, 4, 8], [1, 3, 4, 8]]]
    {
        assert_panics(&["attention:", "[1, 2, 4, 8]", &format!("{value:?}")], || {
            attend(key, value, Attention::default())
        });
    }
    let padded = Attention::default().padding(ones([1, 2]).bool());
    assert_panics(&["attention:", "[1, 3]", "[1, 2]"], || attend([1, 3, 4, 8], [1, 3, 4, 8], padded));
    assert_panics(&["dropout", "not 1"], || Attention::default().dropout(1.0));
    assert_panics(&["rotary_embedding:", "[1, 2, 3, 5]"], || ops::rotary_embedding(ones([1, 2, 3, 5]), 1e4));
}

#[test]
fn norms_and_activations() {
    let x = || ones([2, 3]);
    assert_panics(&["layer_norm:", "[2, 3]", "[1]"], || ops::layer_norm(x(), ones([1]), None, 1e-5));
    assert_panics(&["layer_norm:", "[3]", "[1]"], || ops::layer_norm(x(), ones([3]), Some(ones([1])), 1e-5));
    assert_panics(&["rms_norm:", "[2, 3]", "[2]"], || ops::rms_norm(x(), ones([2]), 1e-5));
    assert_panics(&["batch_norm:", "[2, 3]", "bias of shape [2]"], || {
        ops::batch_norm(x(), ones([3]), ones([2]), 1e-5)
    });
    let statistics = Statistics { mean: ones([3]), variance: ones([1]) };
    assert_panics(&["batch_norm_with:", "[2, 3]", "variance of shape [1]"], || {
        ops::batch_norm_with(x(), ones([3]), ones([3]), statistics, 1e-5)
    });
    assert_panics(&["swiglu:", "[2, 3]", "[1, 3]"], || ops::swiglu(x(), ones([1, 3])));
}

#[test]
fn convolution() {
    for (weight, groups) in [([2, 3, 3, 3], 1), ([3, 2, 3, 3], 2), ([2, 4, 6, 3], 1)] {
        assert_panics(&["conv2d:", "[1, 4, 5, 5]", &format!("{weight:?}")], || {
            ops::conv2d(
                ones([1, 4, 5, 5]),
                ones(weight),
                None,
                ConvOptions::new([1; 2], [0; 2], [1; 2], groups),
            )
        });
    }
}
