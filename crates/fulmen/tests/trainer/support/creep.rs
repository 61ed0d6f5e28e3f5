//! Updates that are too small to move a 16-bit weight, unless they are rounded at random.

use burn::module::Param;
use burn::tensor::FloatDType;
use fulmen::TrainerBuilder;
use fulmen::options::Precision::{True16, True32};
use fulmen::prelude::*;

use super::noisy::values;
use super::{Script, numbers};

/// So many equal weights, each with a gradient of 0.1.
pub(crate) fn weights(count: usize, value: f32) -> Script<Param<Tensor<1>>> {
    let model = move |device: &Device| Param::from_tensor(Tensor::<1>::full([count], value, device));
    Script::new(model, |weight, _, _| Ok((weight.val().cast(FloatDType::F32).sum() * 0.1).into()))
}

/// `trainer` takes whether to round stochastically, and the seed.
pub(crate) fn assert_only_stochastic_rounding_creeps(trainer: impl Fn(bool, u64) -> TrainerBuilder) {
    let creep = |precision, rounds_stochastically, count, seed| {
        let builder = trainer(rounds_stochastically, seed).precision(precision).max_steps(250);
        let task = weights(count, 1000.0).optimized(|| Optimization::sgd(0.01));
        values(&builder.build().unwrap().fit(task, numbers(1)).unwrap().model)
    };
    assert_ne!(creep(True32, true, 1, 1), [1000.0]);
    assert_eq!(creep(True16, false, 1, 1), [1000.0]);
    let rounded = creep(True16, true, 10_000, 1);
    let mean = rounded.iter().map(|&weight| f64::from(weight)).sum::<f64>() / 10_000.0;
    assert!((mean - 999.75).abs() <= 0.02, "{mean}");
    assert!(rounded == creep(True16, true, 10_000, 1) && rounded != creep(True16, true, 10_000, 2));
}
