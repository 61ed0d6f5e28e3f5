//! Activations, rotary embeddings and convolution.

use burn::prelude::*;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{DType, module};
use fulmen_kernels::ops;
use proptest::prelude::*;

use crate::harness::{Case, Comparison, case, cases};

fn check_gelu_tanh(shape: [usize; 2], spread: f64, case: Case) {
    Comparison {
        inputs: &|it| it.next_with(shape, |noise| noise * spread),
        op: &ops::gelu_tanh,
        reference: &|x| {
            let inner = (x.clone() * x.clone() * x.clone() * 0.044_715 + x.clone())
                * std::f64::consts::FRAC_2_PI.sqrt();
            x * (inner.tanh() + 1.0) * 0.5
        },
    }
    .check(case);
}

/// The reference is `x · cos + rotate_half(x) · sin`.
fn check_rotary_embedding(shape @ [_, length, _, size]: [usize; 4], theta: f64, case: Case) {
    let half = size / 2;
    let angle = |place: usize| {
        let frequency = 1.0 / (theta as f32).powf((2 * (place % half)) as f32 / size as f32);
        (place / size) as f32 * frequency
    };
    Comparison {
        inputs: &|it| it.next(shape),
        op: &|x| ops::rotary_embedding(x, theta),
        reference: &|x| {
            let angles = TensorData::new((0..length * size).map(angle).collect(), [1, length, 1, size]);
            let angles = Tensor::<4>::from_data(angles, (&x.device(), DType::F64));
            let rotated =
                Tensor::cat(vec![-x.clone().narrow(3, half, half), x.clone().narrow(3, 0, half)], 3);
            x * angles.clone().cos() + rotated * angles.sin()
        },
    }
    .check(case);
}

proptest! {
    #![proptest_config(cases(32))]

    #[test]
    fn gelu(shape in [1..200_usize, 1..300], spread in 0.1..15.0, case in case()) {
        Comparison {
            inputs: &|it| it.next_with(shape, |noise| noise * spread),
            op: &ops::gelu,
            reference: &|x| x.clone() * ((x * std::f64::consts::FRAC_1_SQRT_2).erf() + 1.0) * 0.5,
        }
        .check(case);
    }

    #[test]
    fn gelu_tanh(shape in [1..200_usize, 1..300], spread in 0.1..15.0, case in case()) {
        check_gelu_tanh(shape, spread, case);
    }

    #[test]
    fn swiglu(shape in [1..200_usize, 1..300], spread in 0.1..15.0, case in case()) {
        Comparison {
            inputs: &|it| (it.next_with(shape, |noise| noise * spread), it.next(shape)),
            op: &|(gate, up)| ops::swiglu(gate, up),
            reference: &|(gate, up)| gate.clone() / ((-gate).exp() + 1.0) * up,
        }
        .check(case);
    }

    #[test]
    fn rotary_embedding([batch, length, heads, half] in [1..4_usize, 1..140, 1..5, 1..35], theta in 10.0..1e6, case in case()) {
        check_rotary_embedding([batch, length, heads, 2 * half], theta, case);
    }

    #[test]
    fn conv2d(
        [images, height, width] in [1..20_usize, 7..12, 7..12],
        [groups, channels, filters] in prop_oneof![[1..4_usize, 1..6, 1..9], [2..12_usize, 1..2, 1..3]],
        [kernel, stride, dilation] in ([1..5_usize, 1..5], [1..4_usize, 1..4], [1..3_usize, 1..3]).prop_map(<[_; 3]>::from),
        padding in [(0..3_usize, 0..3_usize), (0..3, 0..3)],
        has_bias: bool,
        case in case(),
    ) {
        Comparison {
            inputs: &|it| (
                it.next([images, groups * channels, height, width]),
                it.next([groups * filters, channels, kernel[0], kernel[1]]),
                has_bias.then(|| it.next([groups * filters])),
            ),
            op: &|(x, weight, bias)| ops::conv2d(x, weight, bias, ConvOptions::new_with_padding(stride, padding, dilation, groups)),
            reference: &|(x, weight, bias)| {
                let of_group = |group: usize| {
                    let (x, weight) = (x.clone().narrow(1, group * channels, channels), weight.clone().narrow(0, group * filters, filters));
                    module::conv2d(x, weight, None, ConvOptions::new_with_padding(stride, padding, dilation, 1))
                };
                let maps = Tensor::cat((0..groups).map(of_group).collect(), 1);
                bias.into_iter().fold(maps, |maps, bias| maps + bias.reshape([1, -1, 1, 1]))
            },
        }
        .check(case);
    }
}

const PLAIN: Case = Case { frozen: 0, is_strided: false };

/// Neither 16-bit type can count to 5000.
#[test]
fn the_angles_of_16_bit_inputs_are_in_f32() {
    check_rotary_embedding([1, 5000, 1, 4], 1e4, PLAIN);
}

#[test]
fn the_cube_of_a_16_bit_input_is_in_f32() {
    check_gelu_tanh([5, 7], 1000.0, PLAIN);
}
