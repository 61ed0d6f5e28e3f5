//! Dynamic loss scaling, which keeps small gradients within f16's range.

use serde::{Deserialize, Serialize};

/// A power of two, so that scaling and unscaling round nothing. It follows PyTorch's `GradScaler`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LossScale {
    exponent: i32,
    clean_steps: u32,
    /// What an item weighed in the last step, such as its tokens.
    #[serde(default)]
    weight_per_item: Option<f64>,
}

impl LossScale {
    /// The largest power of two in f16. A larger scale would overflow a gradient of 1.
    pub(crate) const INITIAL: Self = Self { exponent: 15, clean_steps: 0, weight_per_item: None };
    const EXPONENTS: std::ops::RangeInclusive<i32> = -14..=24;
    const CLEAN_STEPS_TO_GROW: u32 = 2000;

    pub(crate) fn factor(self) -> f64 {
        2_f64.powi(self.exponent)
    }

    /// A guess at what the losses of so many items weigh together.
    pub(crate) fn expected_weight(self, items: f64) -> f64 {
        (items * self.weight_per_item.unwrap_or(1.0)).round().max(1.0)
    }

    pub(crate) fn with_weight_per_item(self, weight_per_item: f64) -> Self {
        Self { weight_per_item: Some(weight_per_item), ..self }
    }

    pub(crate) fn after_clean_step(self) -> Self {
        match self.clean_steps + 1 {
            Self::CLEAN_STEPS_TO_GROW.. => {
                Self { exponent: (self.exponent + 1).min(*Self::EXPONENTS.end()), clean_steps: 0, ..self }
            }
            clean_steps => Self { clean_steps, ..self },
        }
    }

    /// There is none once the scale is so small that it cannot be the cause.
    pub(crate) fn after_overflow(self) -> Option<Self> {
        Some(Self { exponent: self.exponent - 1, clean_steps: 0, ..self })
            .filter(|next| Self::EXPONENTS.contains(&next.exponent))
    }
}

#[cfg(test)]
mod tests {
    use super::LossScale;

    #[test]
    fn the_scale_halves_on_overflow_and_doubles_after_2000_clean_steps() {
        let after = |scale, steps| (0..steps).fold(scale, |scale: LossScale, _| scale.after_clean_step());
        let halved = after(LossScale::INITIAL, 1500).after_overflow().unwrap();
        assert_eq!(
            [0, 1999, 2000, 4000].map(|steps| after(halved, steps).factor()),
            [16384.0, 16384.0, 32768.0, 65536.0]
        );
    }
}
