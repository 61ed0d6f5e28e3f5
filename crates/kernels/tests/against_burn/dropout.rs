//! Dropout, whose mask is not burn's.

use burn::prelude::*;
use fulmen_kernels::ops;
use proptest::prelude::*;

use crate::harness::{Comparison, assert_panics, case, cases, device, floats, generator, noise};

proptest! {
    #![proptest_config(cases(16))]

    #[test]
    fn both_passes_have_one_mask_on_every_path(shape in [1..4_usize, 1..200, 1..200], probability in 0.05..0.9, case in case()) {
        Comparison {
            inputs: &|it| it.next(shape),
            op: &|x| ops::dropout(x, probability),
            reference: &|x| {
                let is_dropped = ops::dropout(Tensor::<3>::ones(shape, &x.device()), probability).equal_scalar(0.0);
                if x.is_autodiff() { x.mask_fill(is_dropped, 0.0) / (1.0 - probability) } else { x }
            },
        }
        .check(case);
    }
}

/// Each share is within four standard deviations of what independent draws would give.
#[test]
fn elements_are_dropped_independently() {
    const SIDE: usize = 512;
    let _turn = generator();
    device().seed(1);
    for probability in [0.1, 0.5] {
        let draw = || floats(ops::dropout(Tensor::<2>::ones([SIDE, SIDE], &device()), probability));
        let (mask, next) = (draw(), draw());
        let others = [
            (&mask[1..], "the next column"),
            (&mask[8..], "8 columns on"),
            (&mask[SIDE..], "the next row"),
            (&next[..], "the next mask"),
        ];
        let check = |what: &str, count: usize, total: usize, expected: f64| {
            let deviation = (expected * (1.0 - expected) / total as f64).sqrt();
            assert!(
                (count as f64 / total as f64 - expected).abs() < 4.0 * deviation,
                "{what}: {count} of {total}"
            );
        };
        check("all", mask.iter().filter(|&&it| it == 0.0).count(), mask.len(), probability);
        for (other, what) in others {
            let both = mask.iter().zip(other).filter(|(one, other)| **one == 0.0 && **other == 0.0);
            check(what, both.count(), other.len(), probability * probability);
        }
    }
}

#[test]
fn a_probability_out_of_range_is_named() {
    for probability in [-0.1, 1.0, f64::NAN] {
        assert_panics(&["dropout", &probability.to_string()], || ops::dropout(noise([2], 0), probability));
    }
}
