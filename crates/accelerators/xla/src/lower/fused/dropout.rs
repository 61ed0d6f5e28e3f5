//! Dropout, and its mask for attention.

use burn::tensor::DType;
use fulmen_fused::dropout::{COLUMN_STEP, MIX, SEED_RANGE, threshold};
use fulmen_fused::{Operands, operands};

use crate::hlo::Value;

/// What each element of a matrix is multiplied by.
pub(super) fn gains(seed: Value, probability: f64, shape: [usize; 2]) -> Value {
    let [first, second] = [0, 1].map(|index| (seed.at(index) * f64::from(SEED_RANGE)).cast(DType::U32));
    let rows = seed.function.iota(&[shape[0], 1], 0).cast(DType::U32);
    let columns = seed.function.iota(&[shape[1]], 0).cast(DType::U32);
    let hash = mix(mix(rows ^ mix(first)) + second + columns * f64::from(COLUMN_STEP));
    hash.compare("GE", f64::from(threshold(probability))).cast(DType::F32) * (1.0 - probability).recip()
}

fn mix(bits: Value) -> Value {
    MIX.into_iter().fold(bits, |bits, (shift, factor)| {
        (bits ^ bits.binary("shift_right_logical", f64::from(shift))) * f64::from(factor)
    })
}

pub(super) fn apply(probability: f64, inputs: [Option<Value>; 2]) -> Operands<Value> {
    operands!([Some(x), Some(seed)] = inputs);
    let gains = gains(seed, probability, [x.shape().iter().product(), 1]);
    vec![Some(x.widen() * gains.reshape(&x.shape()))]
}
