//! Layer, RMS and batch normalization.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::relu;
use fulmen_kernels::ops::{self, Statistics};
use proptest::prelude::*;

use crate::harness::{Case, Comparison, assert_close, case, cases, channels_last, device, floats, noise};

fn normalize<const D: usize>(centered: Tensor<D>, variance: Tensor<D>, epsilon: f64) -> Tensor<D> {
    centered / (variance + epsilon).sqrt()
}

/// The inputs are `offset + spread · noise`.
fn check_layer_norm(shape: [usize; 3], [offset, spread]: [f64; 2], epsilon: f64, has_bias: bool, case: Case) {
    Comparison {
        inputs: &|it| {
            let x = it.next_with(shape, |noise| noise * spread + offset);
            (x, it.next([shape[2]]), has_bias.then(|| it.next([shape[2]])))
        },
        op: &|(x, weight, bias)| ops::layer_norm(x, weight, bias, epsilon),
        reference: &|(x, weight, bias)| {
            let centered = x.clone() - x.mean_dim(2);
            let scaled =
                normalize(centered.clone(), centered.square().mean_dim(2), epsilon) * weight.unsqueeze();
            bias.into_iter().fold(scaled, |sum, bias| sum + bias.unsqueeze())
        },
    }
    .check(case);
}

fn check_rms_norm(shape: [usize; 3], spread: f64, epsilon: f64, case: Case) {
    Comparison {
        inputs: &|it| (it.next_with(shape, |noise| noise * spread), it.next([shape[2]])),
        op: &|(x, weight)| ops::rms_norm(x, weight, epsilon),
        reference: &|(x, weight)| normalize(x.clone(), x.square().mean_dim(2), epsilon) * weight.unsqueeze(),
    }
    .check(case);
}

fn by_channel(vector: Tensor<1>) -> Tensor<4> {
    vector.reshape([1, -1, 1, 1])
}

fn channel_mean(x: Tensor<4>) -> Tensor<4> {
    x.mean_dim(0).mean_dim(2).mean_dim(3)
}

fn check_batch_norm(shape: [usize; 4], [offset, spread]: [f64; 2], epsilon: f64, case: Case) {
    Comparison {
        inputs: &|it| {
            (it.next_with(shape, |noise| noise * spread + offset), it.next([shape[1]]), it.next([shape[1]]))
        },
        op: &|(x, weight, bias)| {
            let (output, Statistics { mean, variance }) = ops::batch_norm(x.clone(), weight, bias, epsilon);
            let wide = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            let x = x.without_autodiff().cast(DType::F64);
            let center = channel_mean(x.clone());
            for (found, expected) in [(mean, center.clone()), (variance, channel_mean((x - center).square()))]
            {
                assert!(found.dtype() == wide && !found.is_autodiff());
                assert_close(&floats(found), &floats(expected), 1e-4, "a statistic");
            }
            output
        },
        reference: &|(x, weight, bias)| {
            let centered = x.clone() - channel_mean(x);
            normalize(centered.clone(), channel_mean(centered.square()), epsilon) * by_channel(weight)
                + by_channel(bias)
        },
    }
    .check(case);
}

fn images() -> impl Strategy<Value = [usize; 4]> {
    prop_oneof![
        4 => [2..6_usize, 1..12, 1..9, 2..9],
        2 => [3..40_usize, 1..70, 1..2, 1..2],
        1 => [2..4_usize, 17..24, 30..40, 30..40],
    ]
}

proptest! {
    #![proptest_config(cases(32))]

    #[test]
    fn layer_norm(shape in [1..4_usize, 1..70, 3..300], epsilon in 1e-6..0.5, has_bias: bool, case in case()) {
        check_layer_norm(shape, [3.0, 1.0], epsilon, has_bias, case);
    }

    #[test]
    fn rms_norm(shape in [1..4_usize, 1..70, 1..300], epsilon in 1e-6..0.5, case in case()) {
        check_rms_norm(shape, 2.0, epsilon, case);
    }

    #[test]
    fn batch_norm(shape in images(), epsilon in 1e-6..0.5, case in case()) {
        check_batch_norm(shape, [3.0, 1.0], epsilon, case);
    }

    #[test]
    fn batch_norm_relu(shape in images(), [has_shortcut, is_frozen, is_channels_last] in any::<[bool; 3]>(), case in case()) {
        let given = |device: &Device| [0.1, 0.4].map(|value| Tensor::<1>::full([shape[1]], value, device));
        Comparison {
            inputs: &|it| (it.next(shape), it.next([shape[1]]), it.next([shape[1]]), has_shortcut.then(|| it.next(shape))),
            op: &|(x, weight, bias, shortcut)| {
                let [mean, variance] = given(&x.device());
                let x = if is_channels_last { channels_last(x) } else { x };
                ops::batch_norm_relu(x, shortcut, weight, bias, is_frozen.then_some(Statistics { mean, variance }), 0.01).0
            },
            reference: &|(x, weight, bias, shortcut)| {
                let [mut mean, mut variance] = given(&x.device()).map(|it| by_channel(it.cast(DType::F64)));
                if !is_frozen {
                    mean = channel_mean(x.clone());
                    variance = channel_mean((x.clone() - mean.clone()).square());
                }
                let normal = normalize(x - mean, variance, 0.01) * by_channel(weight) + by_channel(bias);
                relu(shortcut.into_iter().fold(normal, |sum, shortcut| sum + shortcut))
            },
        }
        .check(case);
    }

    #[test]
    fn batch_norm_with(
        shape in images(),
        epsilon in 1e-6..0.5,
        dtype in prop::sample::select(&[DType::F32, DType::F64, DType::BF16, DType::F16][..]),
        case in case(),
    ) {
        let statistics = |device: &Device| {
            [noise([shape[1]], 3), noise([shape[1]], 90) + 1.5].map(|it| Tensor::<1>::from_data(it.into_data(), (device, dtype)))
        };
        Comparison {
            inputs: &|it| (it.next(shape), it.next([shape[1]]), it.next([shape[1]])),
            op: &|(x, weight, bias)| {
                let [mean, variance] = statistics(&x.device());
                ops::batch_norm_with(x, weight, bias, Statistics { mean, variance }, epsilon)
            },
            reference: &|(x, weight, bias)| {
                let [mean, variance] = statistics(&x.device()).map(|it| by_channel(it.cast(DType::F64)));
                normalize(x - mean, variance, epsilon) * by_channel(weight) + by_channel(bias)
            },
        }
        .check(case);
    }
}

/// A mean near 100 would be rounded by much of the spread, and the squares of thousands overflow f16.
#[test]
fn statistics_of_16_bit_inputs_are_in_f32() {
    let case = Case { frozen: 0, is_strided: false };
    for range @ [_, spread] in [[100.0, 1.0], [0.0, 3000.0]] {
        check_layer_norm([1, 9, 31], range, 1e-5, true, case);
        check_rms_norm([1, 9, 31], spread, 1e-5, case);
        check_batch_norm([3, 9, 3, 3], range, 1e-5, case);
    }
}

#[test]
fn given_statistics_are_not_rounded_to_16_bits_and_get_no_gradient() {
    for dtype in [DType::BF16, DType::F16, DType::F32] {
        let vector = |value: f32| Tensor::<1>::from_floats([value], &device()).require_grad();
        let statistics = Statistics { mean: vector(4095.5), variance: vector(0.25) };
        let x = Tensor::<2>::full([1, 1], 4096.0, (&device(), dtype));
        let output = ops::batch_norm_with(x, vector(1.0), vector(0.0), statistics.clone(), 0.0);
        let gradients = output.clone().sum().backward();
        assert_eq!(floats(output), [1.0]);
        assert!(statistics.mean.grad(&gradients).is_none() && statistics.variance.grad(&gradients).is_none());
    }
}
