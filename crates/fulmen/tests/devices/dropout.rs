//! Dropout, whose masks differ from the CPU's, against its definition.

use burn::tensor::activation::softmax;
use fulmen::ops::{self, Attention};
use fulmen::prelude::*;

use crate::support::noisy::assert_close;

fn read<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

fn waves<const D: usize>(shape: [usize; D], frequency: f32, device: &Device) -> Tensor<D> {
    let values = (0..shape.iter().product()).map(|place| (place as f32 * frequency).sin()).collect();
    Tensor::from_data(TensorData::new(values, shape), device).require_grad()
}

/// Within four standard deviations.
fn assert_share_of_zeros(values: &[f32], probability: f64) {
    let (zeros, count) = (values.iter().filter(|value| **value == 0.0).count() as f64, values.len() as f64);
    let deviation = (count * probability * (1.0 - probability)).sqrt();
    assert!((zeros - count * probability).abs() < 4.0 * deviation, "{zeros} zeros among {count}");
}

pub(crate) fn both_passes_have_one_mask_that_follows_the_seed(device: &Device) {
    let device = device.clone().autodiff();
    let draw = || {
        let x = Tensor::<2>::ones([37, 271], &device).require_grad();
        let y = ops::dropout(x.clone(), 0.75);
        let gradient = x.grad(&y.clone().sum().backward()).unwrap();
        let y = read(y);
        assert_eq!(y, read(gradient));
        y
    };
    device.seed(1);
    let [first, second] = [draw(), draw()];
    device.seed(1);
    assert!(draw() == first && first != second);
    assert!(first.iter().all(|value| [0.0, 4.0].contains(value)));
    assert_share_of_zeros(&first, 0.75);
}

pub(crate) fn attention_drops_the_same_weights_in_both_passes(device: &Device) {
    let (device, shape @ [batch, length, heads, size]) = (device.clone().autodiff(), [2, 24, 3, 24]);
    let [query, key, value] = [1.0, 2.0, 3.0].map(|frequency| waves(shape, frequency, &device));
    let attend = |value| {
        device.seed(2);
        ops::attention(query.clone(), key.clone(), value, Attention::default().dropout(0.25))
    };
    // With the identity for its values, attention gives its weights.
    let identity = Tensor::<2>::eye(length, &device).reshape([1, length, 1, size]);
    let weights = read(attend(identity.expand([batch, length, heads, size])));
    assert_share_of_zeros(&weights, 0.25);
    let kept = Tensor::<4>::from_data(TensorData::new(weights, shape), &device).sign().swap_dims(1, 2) / 0.75;

    let scores =
        query.clone().swap_dims(1, 2).matmul(key.clone().permute([0, 2, 3, 1])) / (size as f32).sqrt();
    let expected = (softmax(scores, 3) * kept).matmul(value.clone().swap_dims(1, 2)).swap_dims(1, 2);
    let [found, expected] = [attend(value.clone()), expected].map(|context| {
        let gradients = (context.clone() * waves(shape, 5.0, &device)).sum().backward();
        let inputs = [&query, &key, &value].map(|input| read(input.grad(&gradients).unwrap()));
        [read(context), inputs.concat()].concat()
    });
    assert_close(&found, &expected);
}
