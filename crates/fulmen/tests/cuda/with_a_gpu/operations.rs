//! `fulmen::ops` against the CPU's kernels, forward and backward.

use burn::tensor::FloatDType::{BF16, F32};
use fulmen::prelude::*;

use crate::ops::{with_products, without_products};
use crate::probe::Comparison;
use crate::support::{numbers, steady};
use crate::trainer;

macro_rules! comparisons {
    ($($test:ident: $operations:ident in $dtype:ident;)*) => {$(
        #[test]
        #[ignore = "needs an NVIDIA GPU"]
        fn $test() -> Result<()> {
            let gpu = trainer().max_steps(1).build()?.fit(steady(), numbers(1))?.model.a.val().device();
            Comparison { cases: 2, dtype: $dtype, has_gradients: true, operations: $operations }
                .assert_on(&gpu.without_autodiff());
            Ok(())
        }
    )*};
}

comparisons! {
    those_without_products_match: without_products in F32;
    those_without_products_match_in_bf16: without_products in BF16;
    those_with_products_match: with_products in F32;
    those_with_products_match_in_bf16: with_products in BF16;
}
