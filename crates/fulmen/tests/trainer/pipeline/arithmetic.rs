//! A pipeline gives the answer of one device.

use burn::nn::{Linear, LinearConfig};
use burn::tensor::Distribution;
use fulmen::TrainerBuilder;
use fulmen::callbacks::{StagedUnfreezing, WeightAveraging};
use fulmen::options::{Balance, Precision, Recompute};
use fulmen::prelude::*;

use super::{add_a, add_b, first_item, staged_pair, two_devices};
use crate::resume::assert_task_resumes_exactly;
use crate::support::noisy::{self, assert_close, values};
use crate::support::*;

const MODES: [Recompute; 3] = [Recompute::Never, Recompute::Always, Recompute::ExceptLast];

/// The weights, batch norm's statistics and the last validation loss after three epochs.
fn noisy_run(builder: TrainerBuilder) -> Vec<f32> {
    let data = Data::new().train(numbers(24).shuffle()).val(numbers(7));
    let fitted = builder.max_epochs(3).build().unwrap().fit(noisy::staged_task(), data).unwrap();
    [values(&fitted.model), vec![fitted.metrics["val_loss"] as f32]].concat()
}

#[test]
fn chunks_count_by_their_weight_and_a_skipped_one_not_at_all() -> Result<()> {
    let stages = || {
        Stages::with_input(|batch, _| first_item(batch))
            .stage("a", |pair: &Pair, item| Ok((item + 1.0) * pair.a.val()))
            .stage("b", add_b)
            .build()
    };
    let task = script(|_, batch, step| match [3, 9].get(batch[0]) {
        Some(&tokens) => Ok(Loss::mean_over(step.run_stages()?, tokens)),
        None => Ok(Loss::skip()),
    });
    let [a, b] = two_devices().batch_size(3).build()?.fit(task.staged(stages), numbers(3))?.model.values();
    assert_near(a, -1.75);
    assert_near(b, -1.0);
    Ok(())
}

#[test]
fn clipping_is_by_the_norm_over_all_stages() -> Result<()> {
    let task = staged_pair(|pair, _| Ok(pair.a.val() * 3.0), |pair, x| Ok(x + pair.b.val() * 4.0));
    let [a, b] =
        two_devices().batch_size(4).gradient_clip_val(1.0).build()?.fit(task, numbers(4))?.model.values();
    assert_near(a, -0.6);
    assert_near(b, -0.8);
    Ok(())
}

#[test]
fn dropout_batch_norm_and_a_skip_connection_train_as_on_one_device_with_the_same_slices() {
    let cases: [fn(TrainerBuilder) -> TrainerBuilder; _] = [
        |builder| builder,
        |builder| builder.activation_checkpointing(true),
        |builder| builder.callback(StagedUnfreezing::new([(1, "norm"), (2, "input")])),
        |builder| builder.callback(WeightAveraging::ema(0.9)),
    ];
    for configure in cases {
        let alone = noisy_run(configure(quiet().batch_size(3).accumulate_grad_batches(4)));
        let pipeline =
            || configure(two_devices().pipeline_chunks(2).batch_size(6).accumulate_grad_batches(2));
        assert_close(&noisy_run(pipeline()), &alone);
        assert_close(&noisy_run(pipeline().pipeline_recompute(Recompute::Always)), &alone);
    }
}

#[test]
fn neither_recomputation_nor_the_balance_changes_a_bit() {
    for precision in [Precision::True32, Precision::Mixed16, Precision::TrueBf16] {
        let pipeline = || two_devices().precision(precision).pipeline_chunks(4).batch_size(12);
        let expected = noisy_run(pipeline().devices(1));
        assert_ne!(expected, noisy_run(pipeline().seed(1)));
        for mode in MODES {
            assert_eq!(noisy_run(pipeline().devices(3).pipeline_recompute(mode)), expected);
            for balance in [[1, 2].into(), [2, 1].into(), Balance::Time] {
                assert_eq!(
                    noisy_run(pipeline().pipeline_recompute(mode).pipeline_balance(balance)),
                    expected
                );
            }
        }
    }
}

#[test]
fn stages_that_begin_to_draw_late_draw_as_on_one_device() -> Result<()> {
    let noise = |x: &Tensor<1>| match x.clone().into_scalar::<f32>().abs() {
        12.0.. => x.random_like(Distribution::Default),
        _ => x.ones_like(),
    };
    let task = || {
        staged_pair(
            move |pair, x| Ok(noise(&x) * pair.a.val() + x),
            move |pair, x| Ok(noise(&x) * pair.b.val() + x),
        )
    };
    let alone = quiet().max_epochs(1).accumulate_grad_batches(4).build()?.fit(task(), numbers(32))?;
    let staged = two_devices().batch_size(4).build()?.fit(task(), numbers(32))?;
    assert_eq!(staged.model.values(), alone.model.values());
    assert_ne!(alone.model.values()[0].fract(), 0.0);
    Ok(())
}

#[test]
fn noise_in_the_input_an_empty_tensor_and_a_tie_within_a_stage_are_as_on_one_device() -> Result<()> {
    let model = |device: &Device| {
        let [first, tied] = [(); 2].map(|()| LinearConfig::new(1, 1).init(device));
        vec![first, tied.clone(), tied]
    };
    let stages = || {
        let noise = |_: &Batch, _| Tensor::<2>::random([1, 1], Distribution::Default, &Device::flex());
        Stages::with_input(noise)
            .stage("0", |net: &Vec<Linear>, x| {
                Ok((Tensor::<2>::zeros([3, 0], &x.device()), net[0].forward(x)))
            })
            .stage("1", |net, (empty, x)| Ok(net[2].forward(net[1].forward(x)) * empty.dims()[0] as f32))
            .owning("2")
            .build()
    };
    let fit = |builder: TrainerBuilder| -> Result<_> {
        let task = Script::new(model, |_, _, step| Ok(step.run_stages::<Tensor<2>>()?.tanh().mean().into()));
        Ok(values(&builder.max_epochs(1).build()?.fit(task.staged(stages), numbers(6))?.model))
    };
    let alone = fit(quiet().accumulate_grad_batches(2))?;
    assert_close(&fit(two_devices().batch_size(2))?, &alone);
    assert_close(&fit(quiet().strategy("dp").devices(2).batch_size(2))?, &alone);
    Ok(())
}

#[test]
fn a_trained_model_validates_and_predicts_through_a_pipeline() -> Result<()> {
    let task = || {
        staged_pair(add_a, add_b).validated(|_, _, step| {
            let output: Tensor<1> = step.run_stages()?;
            step.log("mean", output);
            Ok(())
        })
    };
    let mut trainer = two_devices().batch_size(5).build()?;
    let model = trainer.fit(task(), numbers(5))?.model;
    // The items have a mean of 4, and each weight is -1.
    assert_near(trainer.validate(task(), &model, numbers(9))?["mean"], 2.0);
    assert_eq!(trainer.predict(task(), &model, numbers(7))?, [0, 1, 2, 3, 4, 5, 6]);
    Ok(())
}

#[test]
fn a_cut_at_any_step_resumes_to_the_same_bits() -> Result<()> {
    let configure = |builder: TrainerBuilder| {
        let pipeline = builder.strategy("pipeline").devices(2).pipeline_chunks(2);
        pipeline.pipeline_balance(Balance::Time).pipeline_recompute(Recompute::ExceptLast)
    };
    assert_task_resumes_exactly(noisy::staged_task, tempfile::tempdir()?.path(), configure, noisy::data())
}

#[test]
fn so_does_a_pipeline_on_each_of_two_nodes() -> Result<()> {
    let configure =
        |builder: TrainerBuilder| builder.strategy("pipeline").devices(2).num_nodes(2).pipeline_chunks(2);
    assert_task_resumes_exactly(noisy::staged_task, tempfile::tempdir()?.path(), configure, noisy::data())
}
