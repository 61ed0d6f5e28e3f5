//! From f32 to f16.

use burn::tensor::f16;
use fulmen_lazy::mix;

use crate::Overflow;

/// Rounds to nearest, or at random if there is a `key`.
pub(crate) fn round(exact: &[f32], key: Option<u64>, overflow: Overflow) -> Vec<f16> {
    let round = |(&value, position): (&f32, u64)| {
        let rounded = match key {
            Some(key) if value.is_finite() => at_random(value, mix(key, position)),
            _ => f16::from_f32(value),
        };
        // An infinity that was there already, such as a mask's, is no overflow.
        match overflow {
            _ if !(rounded.is_infinite() && value.is_finite()) => rounded,
            Overflow::Nan => f16::NAN,
            Overflow::Saturate => f16::MAX.copysign(rounded),
        }
    };
    exact.iter().zip(0..).map(round).collect()
}

/// One of the value's two neighbours, with the chances that make the mean exact.
fn at_random(value: f32, bits: u64) -> f16 {
    const LEAST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();
    const EPSILON: f32 = f16::EPSILON.to_f32_const();
    const EXPONENT_BITS: u32 = f32::INFINITY.to_bits();
    let gap = f32::from_bits(value.to_bits() & EXPONENT_BITS).max(LEAST_NORMAL) * EPSILON;
    // The gap is a power of two, so all of this is exact.
    let gaps = value.abs() / gap;
    let whole = gaps as u32 as f32;
    let uniform = (bits >> 40) as f32 / (1 << 24) as f32;
    f16::from_f32(((whole + f32::from(uniform < gaps - whole)) * gap).copysign(value))
}
