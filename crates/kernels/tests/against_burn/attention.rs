//! Attention.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::softmax;
use fulmen_kernels::ops::{self, Attention};
use proptest::prelude::*;

use crate::harness::{Comparison, PLAIN, assert_close, case, cases, device, floats, noise};

proptest! {
    #![proptest_config(cases(64))]

    #[test]
    fn attention(
        // Heads of size 1 would reach Flex's matrix-vector product, which sums f16 in f16.
        [batch, kv_heads, group, size] in [1..3_usize, 1..4, 1..4, 2..20],
        length in prop_oneof![3 => 1..20_usize, 1 => 45..110_usize],
        keys in prop::option::of(1..110_usize),
        [is_causal, is_padded] in any::<[bool; 2]>(),
        dropout in prop_oneof![Just(0.0), 0.1..0.5],
        scale in prop::option::of(0.05..1.0),
        case in case(),
    ) {
        let (keys, heads) = (keys.unwrap_or(length), kv_heads * group);
        let padding = Vec::from_iter(floats(noise([batch, keys], size)).into_iter().map(|it| is_padded && it > 0.0));
        let is_hidden = |sequence: usize, query: usize, key: usize| {
            padding[sequence * keys + key] || is_causal && key + length > query + keys
        };
        Comparison {
            inputs: &|it| [[length, heads], [keys, kv_heads], [keys, kv_heads]].map(|[n, heads]| it.next([batch, n, heads, size])),
            op: &|[query, key, value]| {
                let mask = is_padded.then(|| Tensor::from_data(TensorData::new(padding.clone(), [batch, keys]), &key.device()));
                let options = scale.into_iter().fold(Attention::default().dropout(dropout), Attention::scale);
                let options = mask.into_iter().fold(options, Attention::padding);
                ops::attention(query, key, value, if is_causal { options.causal() } else { options })
            },
            reference: &|[query, key, value]| {
                let device = query.device();
                let shared = Vec::from_iter((0..heads).map(|head| (head / group) as i64));
                let [key, value] = [key, value].map(|it| it.select(2, Tensor::<1, Int>::from_data(&shared[..], &device)).swap_dims(1, 2));
                let hidden = (0..batch * length * keys).map(|at| is_hidden(at / keys / length, at / keys % length, at % keys));
                let hidden = Tensor::<4, Bool>::from_data(TensorData::new(hidden.collect(), [batch, 1, length, keys]), &device);
                let scores = query.swap_dims(1, 2).matmul(key.transpose()) * scale.unwrap_or((size as f64).powf(-0.5));
                let weights = softmax(scores.mask_fill(hidden.clone(), -1e9), 3).mask_fill(hidden, 0.0);
                ops::dropout(weights, dropout).matmul(value).swap_dims(1, 2)
            },
        }
        .check(case);
    }
}

/// The products are exact in 16 bits. The scaled scores are not: near 683, bf16 has steps of 4 and f16 of 0.5.
#[test]
fn the_softmax_of_16_bit_scores_is_in_f32() {
    for (dtype, step) in [(DType::BF16, 16.0), (DType::F16, 2.0)] {
        let tensor =
            |values: &[f32]| Tensor::<1>::from_data(values, (&device(), dtype)).reshape([1, -1, 1, 1]);
        let (key, value) = (tensor(&[2048.0, 2048.0 + step]), tensor(&[1.0, 0.0]));
        let found = floats(ops::attention(tensor(&[1.0]), key, value, Attention::default().scale(1.0 / 3.0)));
        assert_close(
            &[found[0] * (1.0 + (step / 3.0).exp())],
            &[1.0],
            1.0 / 128.0,
            "the lighter key's weight",
        );
    }
}

/// Long enough for the large blocks of queries, and for the keys to be more than one block of a product's depth.
#[test]
fn a_long_sequence_is_summed_in_blocks() {
    Comparison {
        inputs: &|it| [2, 1, 1].map(|heads| it.next([1, 610, heads, 5])),
        op: &|[query, key, value]| {
            ops::attention(query, key, value, Attention::default().causal().scale(1.0))
        },
        reference: &|[query, key, value]| {
            let future = Tensor::<2, Bool>::tril_mask([610, 610], 0, &query.device()).unsqueeze();
            let scores = query.swap_dims(1, 2).matmul(key.permute([0, 2, 3, 1])).mask_fill(future, -1e9);
            softmax(scores, 3).matmul(value.swap_dims(1, 2)).swap_dims(1, 2)
        },
    }
    .check(PLAIN);
}
