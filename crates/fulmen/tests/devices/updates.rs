//! The update of all tensors at once, against the CPU's.

use burn::module::Param;
use burn::tensor::FloatDType;
use fulmen::TrainerBuilder;
use fulmen::optim::Group;
use fulmen::options::{ClipAlgorithm, Precision};
use fulmen::prelude::*;

use crate::support::noisy::{assert_close, values};
use crate::support::{Batch, Script, each_step, notes, numbers, quiet};
use crate::trainer;

/// Around the 1,024 elements that a kernel's block has.
const SHAPES: [[usize; 2]; 6] = [[1, 1], [3, 341], [32, 32], [5, 205], [7, 3], [41, 101]];

#[derive(Module, Debug)]
pub(crate) struct Weights {
    all: Vec<Param<Tensor<2>>>,
}

/// Its loss leaves out the second tensor in the second step.
pub(crate) fn many_tensors(count: usize) -> Script<Weights> {
    let weight = |index: usize, device: &Device| {
        let shape @ [rows, columns] = SHAPES[index % SHAPES.len()];
        let values = (0..rows * columns).map(|place| ((place + index) as f32).sin()).collect();
        Param::from_data(TensorData::new(values, shape), device)
    };
    let loss = |weights: &Weights, batch: Batch, step: &mut Step| {
        let is_used = |&(index, _): &(usize, _)| index != 1 || step.progress().global_step() != 1;
        let term = |(_, weight): (_, &Param<Tensor<2>>)| {
            (weight.val().cast(FloatDType::F32) + 2.0 + batch[0] as f32 / 8.0).square().sum() / 16.0
        };
        Ok(Tensor::cat(weights.all.iter().enumerate().filter(is_used).map(term).collect(), 0).sum().into())
    };
    Script::new(move |device| Weights { all: (0..count).map(|index| weight(index, device)).collect() }, loss)
}

fn assert_as_on_the_cpu(optimization: fn() -> Optimization, options: fn(TrainerBuilder) -> TrainerBuilder) {
    let [found, expected] = [trainer(), quiet().accelerator("cpu")].map(|builder| {
        let mut trainer = options(builder).max_steps(4).build().unwrap();
        values(&trainer.fit(many_tensors(6).optimized(optimization), numbers(16)).unwrap().model)
    });
    assert_close(&found, &expected);
}

pub(crate) fn each_rule_matches() {
    let rules: [fn() -> _; 5] = [
        || Optimization::sgd(0.1).weight_decay(0.1),
        || Optimization::sgd(0.1).momentum(0.9),
        || Optimization::sgd(0.1).nesterov(0.9),
        || Optimization::adam(0.1).weight_decay(0.1).warmup(2),
        || Optimization::adamw(0.1).group(Group::matching("all.2").lr(0.3).weight_decay(0.5)),
    ];
    rules.into_iter().for_each(|rule| assert_as_on_the_cpu(rule, |builder| builder));
}

pub(crate) fn clipping_and_accumulation_match() {
    let sgd = || Optimization::sgd(1.0).momentum(0.5);
    assert_as_on_the_cpu(sgd, |builder| builder.gradient_clip_val(3.0).accumulate_grad_batches(3));
    assert_as_on_the_cpu(sgd, |builder| {
        builder.gradient_clip_val(0.25).gradient_clip_algorithm(ClipAlgorithm::Value)
    });
}

pub(crate) fn working_copies_follow_the_weights(precision: Precision) {
    let [half, full] = [precision, Precision::True32].map(|precision| {
        let mut trainer = trainer().precision(precision).max_steps(6).build().unwrap();
        let task = many_tensors(6).optimized(|| Optimization::sgd(1.0));
        values(&trainer.fit(task, numbers(16)).unwrap().model)
    });
    let largest =
        half.iter().zip(&full).map(|(half, full)| (half - full).abs()).max_by(f32::total_cmp).unwrap();
    // Copies that stayed as they were at first would leave the weights 0.5 off.
    assert!(0.0 < largest && largest < 2e-2, "{largest}");
}

pub(crate) fn an_update_leaves_earlier_weights_as_they_were() {
    let hook = each_step(|ctx, _| {
        let snapshot = ctx.model::<Weights>().unwrap().valid();
        Ok((values(&snapshot), snapshot))
    });
    let mut trainer = trainer().max_steps(3).callback(hook).build().unwrap();
    trainer.fit(many_tensors(3).optimized(|| Optimization::adam(0.1)), numbers(8)).unwrap();
    let steps = notes::<(Vec<f32>, Weights)>(&trainer);
    assert!(steps.iter().all(|(then, snapshot)| values(snapshot) == *then) && steps[0].0 != steps[1].0);
}
