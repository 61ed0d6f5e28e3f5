//! Activations, pooling and embeddings.

use burn::nn::pool::MaxPool2dConfig;
use burn::prelude::*;
use burn::tensor::{DType, activation};
use fulmen_kernels::{Tuned, ops};
use proptest::prelude::*;

use crate::harness::{Case, Comparison, PLAIN, assert_panics, case, cases, channels_last, device, noise};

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
    fn relu(shape in [1..4_usize, 1..70, 1..15, 1..15], is_channels_last: bool, case in case()) {
        Comparison {
            inputs: &|it| it.next(shape),
            op: &|x| ops::relu(if is_channels_last { channels_last(x) } else { x }),
            reference: &activation::relu,
        }
        .check(case);
    }

    #[test]
    fn max_pooling(shape in [1..4_usize, 1..40, 3..20, 3..20], is_channels_last: bool, case in case()) {
        let layer = MaxPool2dConfig::new([3, 2]).with_strides([2, 1]).init();
        Comparison {
            inputs: &|it| it.next(shape),
            op: &|x| layer.tuned(if is_channels_last { channels_last(x) } else { x }),
            reference: &|x| layer.forward(x),
        }
        .check(case);
    }

    /// The table may have another use, as a tied one does, and the lookup then adds to that one's gradient.
    #[test]
    fn embedding(
        [rows, width, batch, length] in [1..30_usize, 1..70, 1..4, 1..40],
        padding in prop::option::of(0..3_i64),
        other_uses in 0..3_usize,
        case in case(),
    ) {
        let ids = Vec::from_iter((0..batch * length).map(|place| (place * place % rows) as i64));
        let tokens = |device: &Device| Tensor::<2, Int>::from_data(TensorData::new(ids.clone(), [batch, length]), device);
        let look_up = |table: Tensor<2>| ops::embedding(table.clone(), tokens(&table.device()), padding);
        let select = |table: Tensor<2>| {
            let row = |&id: &i64| {
                let row = table.clone().narrow(0, id as usize, 1);
                if Some(id) == padding { row.clone().detach() + row * 0.0 } else { row }
            };
            Tensor::cat(ids.iter().map(row).collect(), 0).reshape([batch, length, width])
        };
        let with_other_uses = |table: Tensor<2>, look_up: &dyn Fn(Tensor<2>) -> Tensor<3>| match other_uses {
            0 => look_up(table),
            1 => look_up(table.clone()) + table.narrow(0, 0, 1).unsqueeze(),
            _ => look_up(table.clone()) * look_up(table),
        };
        Comparison {
            inputs: &|it| it.next([rows, width]),
            op: &|table| with_other_uses(table, &look_up),
            reference: &|table| with_other_uses(table, &select),
        }
        .check(case);
    }
}

#[test]
fn a_token_that_is_no_row_is_named() {
    for token in [-1, 3] {
        let tokens = Tensor::from_data([[0, token]], &device());
        assert_panics(&["embedding", &token.to_string(), "3 rows"], || {
            ops::embedding(noise([3, 2], 0), tokens, None)
        });
    }
}

/// Neither 16-bit type can count to 5000.
#[test]
fn the_angles_of_16_bit_inputs_are_in_f32() {
    check_rotary_embedding([1, 5000, 1, 4], 1e4, PLAIN);
}

#[test]
fn the_cube_of_a_16_bit_input_is_in_f32() {
    check_gelu_tanh([5, 7], 1000.0, PLAIN);
}
