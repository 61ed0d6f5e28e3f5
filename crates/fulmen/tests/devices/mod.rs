//! Tests that every accelerator with fused operations must pass. The test crate gives its `trainer`.

pub(crate) mod dropout;
pub(crate) mod learning;
pub(crate) mod models;
pub(crate) mod ops;
#[allow(dead_code, reason = "only the lazy device's tests use all of it")]
pub(crate) mod probe;
pub(crate) mod updates;

use fulmen::prelude::*;

use crate::support::{each_step, numbers, steady};

/// Calls `work` with the open device.
pub(crate) fn with_device(mut work: impl FnMut(&Device) + Send + 'static) {
    let hook = each_step(move |ctx, _| {
        work(&ctx.device().clone().without_autodiff());
        assert_no_fallback(ctx);
        Ok(())
    });
    crate::trainer().max_steps(1).callback(hook).build().unwrap().fit(steady(), numbers(1)).unwrap();
}

/// Only a lazy device has them.
fn assert_no_fallback(ctx: &Context) {
    let stats = ctx.device_stats().remove(0);
    assert_eq!(stats.iter().find(|(name, count)| name == "fallbacks" && *count > 0.0), None);
}

/// Declares the tests, each with the attributes, for a device whose 16-bit type and precision these are.
macro_rules! declare {
    ($(#[$attribute:meta])* $half:ident, $mixed:ident) => {
        use burn::tensor::FloatDType::{F32, $half};
        use fulmen::options::Precision::{True32, $mixed};
        use fulmen_models::{AutoCausalLm, Bert, Lora, ResNet};
        use $crate::devices::models::{assert_trains_as_on_the_cpu as trains, *};
        use $crate::devices::ops::{assert_match, *};
        use $crate::devices::{dropout, learning, updates, with_device};

        $crate::devices::declare! { @all ($(#[$attribute])*)
            operations_without_products_match: assert_match(without_products, F32);
            operations_without_products_match_in_16_bits: assert_match(without_products, $half);
            operations_with_products_match: assert_match(with_products, F32);
            operations_with_products_match_in_16_bits: assert_match(with_products, $half);
            every_kind_of_attention_matches: assert_match(attentions, F32);
            every_kind_of_loss_matches: assert_match(losses, F32);
            dropout_follows_the_seed: with_device(dropout::both_passes_have_one_mask_that_follows_the_seed);
            attention_has_dropout: with_device(dropout::attention_drops_the_same_weights_in_both_passes);
            each_optimizer_matches: updates::each_rule_matches();
            clipping_and_accumulation_match: updates::clipping_and_accumulation_match();
            working_copies_follow_the_weights: updates::working_copies_follow_the_weights($mixed);
            an_update_spares_a_snapshot: updates::an_update_leaves_earlier_weights_as_they_were();
            it_learns_in_16_bits: learning::it_learns_and_the_cpu_goes_on($mixed).unwrap();
            gpt2_trains_as_on_the_cpu: trains::<AutoCausalLm>(gpt2(), None, True32).unwrap();
            llama_trains_as_on_the_cpu: trains::<AutoCausalLm>(llama(), None, True32).unwrap();
            llama_trains_as_on_the_cpu_in_16_bits: trains::<AutoCausalLm>(llama(), None, $mixed).unwrap();
            lora_trains_as_on_the_cpu: trains::<AutoCausalLm>(llama(), Some(Lora::new(4)), True32).unwrap();
            bert_trains_as_on_the_cpu: trains::<Bert>(distilbert(), None, True32).unwrap();
            resnet_trains_as_on_the_cpu: trains::<ResNet>(resnet(), None, True32).unwrap();
        }
    };
    (@all $attributes:tt $($test:ident: $body:expr;)*) => {
        $($crate::devices::declare! { @one $attributes $test: $body })*
    };
    (@one ($(#[$attribute:meta])*) $test:ident: $body:expr) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            $body
        }
    };
}
pub(crate) use declare;
