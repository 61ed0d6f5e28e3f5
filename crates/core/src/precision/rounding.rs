//! Stochastic rounding to 16 bits, in plain tensor operations so that it runs on any device.

use burn::tensor::{FloatDType, Tensor};

/// Rounds each f32 to one of its two neighbours in `dtype`, with the chances that make the mean exact.
/// `uniform` has a draw between 0 and 1 for each.
///
/// A value that rounds to the largest finite number never goes on to infinity. NaN stays NaN.
pub(crate) fn round_stochastically(exact: Tensor<1>, dtype: FloatDType, uniform: Tensor<1>) -> Tensor<1> {
    let (mantissa_bits, least_exponent) = if dtype == FloatDType::F16 { (10, -24) } else { (7, -133) };
    let round = |value: Tensor<1>| value.cast(dtype).cast(FloatDType::F32);
    let nearest = round(exact.clone());
    let error = exact - nearest.clone();
    // The other neighbour is what any step of between a half and one and a half gaps rounds to. This
    // one is from 5/8 to 5/4 of a gap, which needs no logarithm and holds on both sides of a power of two.
    let step = nearest
        .clone()
        .abs()
        .mul_scalar(0.625 * 2_f64.powi(-mantissa_bits))
        .clamp_min(2_f64.powi(least_exponent));
    let other = round(nearest.clone() + error.clone().sign() * step);
    // The chance is NaN for a value that is exact or not finite, and no number is less than NaN.
    let chance = error / (other.clone() - nearest.clone());
    nearest.mask_where(uniform.lower(chance), other).cast(dtype)
}

#[cfg(test)]
mod tests {
    use burn::tensor::{Device, bf16, f16};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const DRAWS: usize = 1024;

    /// Rounds `value` once for each of some evenly spaced draws, so the mean has no sampling noise.
    fn outcomes(value: f32, dtype: FloatDType) -> Vec<f32> {
        let draws: Vec<_> = (0..DRAWS).map(|index| index as f32 / DRAWS as f32).collect();
        let tensor = |values: &[f32]| Tensor::<1>::from_floats(values, &Device::flex());
        round_stochastically(tensor(&[value; DRAWS]), dtype, tensor(&draws)).try_into_vec_as().unwrap()
    }

    /// The number with these bits and the next one from zero.
    fn neighbours(bits: u16, dtype: FloatDType) -> [f32; 2] {
        [bits, bits + 1].map(|bits| {
            if dtype == FloatDType::F16 {
                f16::from_bits(bits).to_f32()
            } else {
                bf16::from_bits(bits).to_f32()
            }
        })
    }

    fn magnitudes() -> impl Strategy<Value = (FloatDType, u16)> {
        let of = |dtype, mantissa_bits: u16, largest: u16| {
            let exponents = 1..largest >> mantissa_bits;
            let beside_a_power_of_two =
                (exponents, 0..2_u16).prop_map(move |(exponent, below)| (exponent << mantissa_bits) - below);
            let subnormal = 0..1_u16 << mantissa_bits;
            (
                Just(dtype),
                prop_oneof![0..largest, subnormal, beside_a_power_of_two, Just(0), Just(largest - 1)],
            )
        };
        prop_oneof![of(FloatDType::F16, 10, f16::MAX.to_bits()), of(FloatDType::BF16, 7, bf16::MAX.to_bits())]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 512,
            rng_seed: RngSeed::Fixed(4),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn rounding_picks_a_neighbour_without_bias(
            (dtype, bits) in magnitudes(),
            sixteenths in 0..16_u8,
            is_negative: bool,
        ) {
            let [near, far] = neighbours(bits | u16::from(is_negative) << 15, dtype);
            let outcomes = outcomes(near + (far - near) / 16.0 * f32::from(sixteenths), dtype);
            prop_assert!(outcomes.iter().all(|outcome| [near, far].contains(outcome)));
            let far_ones = outcomes.iter().filter(|&&outcome| outcome == far).count();
            prop_assert_eq!(far_ones, DRAWS / 16 * usize::from(sixteenths));
        }
    }

    #[test]
    fn overflow_and_nan_are_never_made_or_hidden() {
        for (dtype, largest) in [(FloatDType::F16, f16::MAX.to_f32()), (FloatDType::BF16, bf16::MAX.to_f32())]
        {
            for sign in [1.0, -1.0] {
                assert_eq!(outcomes(sign * largest * 1.0002, dtype), [sign * largest; DRAWS]);
                assert_eq!(outcomes(sign * f32::MAX, dtype), [sign * f32::INFINITY; DRAWS]);
                assert_eq!(outcomes(sign * f32::INFINITY, dtype), [sign * f32::INFINITY; DRAWS]);
            }
            assert!(outcomes(f32::NAN, dtype).iter().all(|outcome| outcome.is_nan()));
        }
    }
}
