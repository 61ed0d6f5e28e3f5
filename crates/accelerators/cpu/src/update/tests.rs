use std::sync::Arc;

use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, AdamWConfig, DynOptimizer, DynState, SgdConfig, StateSink};
use burn::tensor::TensorData;
use fulmen_autodiff::internal::{erase, typed};
use fulmen_core::internal::SgdSettings;
use fulmen_core::optim::AdamSettings;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A transposed, and so strided, matrix.
fn wave([rows, columns]: [usize; 2], phase: f32) -> Tensor<2> {
    let values = Vec::from_iter((0..rows * columns).map(|index| (index as f32 * 0.7 + phase).sin()));
    Tensor::from_data(TensorData::new(values, [columns, rows]), &Device::flex()).transpose()
}

fn bytes<const D: usize>(tensor: Tensor<D>) -> Vec<u8> {
    tensor.into_data().as_bytes().to_vec()
}

fn saved(optimizer: &dyn DynOptimizer, state: &DynState) -> (String, Vec<(String, Vec<u8>)>) {
    let mut sink = StateSink::default();
    optimizer.state_flatten("state", state, &mut sink);
    let tensors = sink.tensors.into_iter().map(|(name, data)| (name, data.as_bytes().to_vec()));
    (format!("{:?}", sink.scalars), tensors.collect())
}

#[derive(Clone, Copy, Debug)]
struct Case {
    shape: [usize; 2],
    lr: f64,
    dtype: FloatDType,
    scale: f64,
    limit: Option<f64>,
    clamps: bool,
}

fn case() -> impl Strategy<Value = Case> {
    let shape = prop_oneof![3 => [1..40_usize, 1..40], 1 => [257..300_usize, 257..300]];
    let dtype = prop_oneof![Just(FloatDType::F32), Just(FloatDType::BF16)];
    (shape, 1e-4..0.5, dtype, prop_oneof![Just(1.0), 0.1..3.0], prop::option::of(0.1..0.9), any::<bool>())
        .prop_map(|(shape, lr, dtype, scale, limit, clamps)| Case { shape, lr, dtype, scale, limit, clamps })
}

/// Three updates give the weights, their rounded copy and the state that burn's operations give, bit for bit.
fn check(rule: FusedRule, burns: &dyn DynOptimizer, case: Case) {
    let Case { shape, lr, dtype, scale, limit, clamps } = case;
    let factor = |limit| Clip::Multiply(Tensor::full([1], limit, &Device::flex()));
    let clip = limit.map(|limit| if clamps { Clip::Clamp(limit) } else { factor(limit) });
    let (start, fused) = (wave(shape, 0.0), rule.on(Arc::new(Kernels)));
    let working_copy = Some(erase(start.clone().cast(FloatDType::BF16)));
    let mut values = Updated { weight: erase(start.clone()), working_copy, moments: Vec::new() };
    let (mut expected, mut expected_state) = (start.clone().into_bridge(), None);
    let (mut unfused, mut unfused_state) = (start.into_bridge(), None);
    for step in 1..=3 {
        let gradient = wave(shape, step as f32).cast(dtype);
        let scaled = gradient.clone().cast(FloatDType::F32).mul_scalar(scale);
        let clipped = limit
            .into_iter()
            .fold(scaled, |it, limit| if clamps { it.clamp(-limit, limit) } else { it * limit });
        (expected, expected_state) =
            burns.step_dyn(2, lr, expected, clipped.clone().into_bridge(), expected_state);
        (unfused, unfused_state) = fused.step_dyn(2, lr, unfused, clipped.into_bridge(), unfused_state);
        let update = Update { group: 0, rule, lr, time: step, values, gradient: gradient.flatten(0, 1) };
        values = Kernels.update(vec![update], scale, clip.as_ref()).remove(0);
    }
    let [found, rounded] = [values.weight, values.working_copy.unwrap()].map(typed::<2>);
    let [unfused, expected] = [unfused, expected].map(Tensor::<2>::from_bridge);
    assert_eq!([found.dims(), rounded.dims()], [shape; 2]);
    assert!([found, unfused].map(bytes) == [(); 2].map(|()| bytes(expected.clone())), "the weights differ");
    assert!(bytes(rounded) == bytes(expected.cast(FloatDType::BF16)), "the working copy differs");
    let state = saved(burns, &expected_state.unwrap());
    assert!(saved(&*fused, &unfused_state.unwrap()) == state, "the states differ");
    assert!(
        values.moments.into_iter().map(bytes).eq(state.1.into_iter().map(|(_, it)| it)),
        "the moments differ"
    );
}

fn penalty(decay: f64) -> Option<WeightDecayConfig> {
    (decay > 0.0).then(|| WeightDecayConfig::new(decay as f32))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn adam_equals_burns(
        betas in (0.0..0.99, 0.5..0.9999),
        decay in prop_oneof![Just(0.0), 0.001..0.3],
        is_decoupled: bool,
        case in case(),
    ) {
        let mut settings = AdamSettings::default();
        (settings.betas, settings.weight_decay, settings.is_decoupled) = (betas, decay, is_decoupled);
        let (first, second) = (betas.0 as f32, betas.1 as f32);
        let burns: Box<dyn DynOptimizer> = if is_decoupled {
            let config = AdamWConfig::new().with_beta_1(first).with_beta_2(second);
            Box::new(config.with_epsilon(1e-8).with_weight_decay(decay as f32).build())
        } else {
            let config = AdamConfig::new().with_beta_1(first).with_beta_2(second);
            Box::new(config.with_epsilon(1e-8).with_weight_decay(penalty(decay)).build())
        };
        check(FusedRule::Adam(settings), &*burns, case);
    }

    #[test]
    fn sgd_equals_burns(
        momentum in prop_oneof![1 => Just(0.0), 2 => 0.1..0.99],
        decay in prop_oneof![Just(0.0), 0.001..0.3],
        nesterov: bool,
        case in case(),
    ) {
        let config = (momentum > 0.0).then_some(MomentumConfig { momentum, dampening: 0.0, nesterov });
        let burns = SgdConfig::new().with_momentum(config).with_weight_decay(penalty(decay)).build();
        check(FusedRule::Sgd(SgdSettings { momentum, nesterov, decay }), &burns, case);
    }

    #[test]
    fn sums_and_norms_equal_burns(Case { shape, dtype, scale, .. } in case()) {
        let [one, other] = [0.0, 1.0].map(|phase| wave(shape, phase).flatten::<1>(0, 1).cast(dtype));
        let wide = |tensor: &Tensor<1>| tensor.clone().cast(FloatDType::F32);
        prop_assert!(bytes(add(one.clone(), other.clone())) == bytes(wide(&one) + wide(&other)));

        let expected: f64 = (other.clone().cast(FloatDType::F64) * scale).square().sum().into_scalar();
        let found = [1, 3].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| sum_of_squares(other.clone(), scale))
        });
        prop_assert!(found[0] == found[1] && (f64::from(found[0]) / expected - 1.0).abs() < 1e-6, "{found:?}");
    }
}
