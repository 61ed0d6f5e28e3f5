//! `fulmen::ops` against the CPU's kernels, forward and backward.

use burn::tensor::FloatDType::{BF16, F32};
use fulmen::prelude::*;

use crate::ops::{with_products, without_products};
use crate::probe::{Comparison, tolerance};
use crate::support::{numbers, steady};
use crate::trainer;

macro_rules! comparisons {
    ($($test:ident: $operations:ident in $dtype:ident, within $tolerance:expr;)*) => {$(
        #[test]
        #[ignore = "needs an NVIDIA GPU"]
        fn $test() -> Result<()> {
            let gpu = trainer().max_steps(1).build()?.fit(steady(), numbers(1))?.model.a.val().device();
            let (dtype, tolerance, operations) = ($dtype, $tolerance, $operations);
            Comparison { cases: 2, dtype, has_gradients: true, tolerance, operations }
                .assert_on(&gpu.without_autodiff());
            Ok(())
        }
    )*};
}

comparisons! {
    those_without_products_match: without_products in F32, within tolerance(F32);
    those_without_products_match_in_bf16: without_products in BF16, within tolerance(BF16);
    those_with_products_match: with_products in F32, within tolerance(F32);
    those_with_products_match_in_bf16: with_products in BF16, within tolerance(BF16);
}
