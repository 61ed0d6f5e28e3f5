//! Several ranks give the answer of one.

use burn::nn::{BatchNorm, BatchNormConfig};
use burn::tensor::Distribution;
use fulmen::prelude::*;
use fulmen::{Fitted, TrainerBuilder};

use super::two_ranks;
use crate::data::by_step;
use crate::metrics::assert_matches_scikit_learn;
use crate::optimization::{three_and_four, tied, uneven_tokens};
use crate::resume::assert_resumes_exactly;
use crate::support::noisy::{self, values};
use crate::support::*;

/// One epoch, after each step of which all ranks must hold the same bits.
pub(super) fn fit<M: Module + 'static>(
    builder: TrainerBuilder,
    task: Script<M>,
    data: impl Into<Data<Batch>>,
) -> Fitted<Script<M>> {
    let compare = each_step(|ctx, _| {
        let all = ctx.all_gather(values(ctx.model::<M>().unwrap()))?;
        assert!(all.iter().all(|theirs| *theirs == all[0]), "the replicas differ: {all:?}");
        Ok(())
    });
    builder.max_epochs(1).callback(compare).build().unwrap().fit(task, data).unwrap()
}

fn assert_weights_clipping_and_ties_hold(builder: impl Fn() -> TrainerBuilder) {
    assert_near(
        fit(builder().global_batch_size(2), uneven_tokens(), numbers(2).batch_size(1)).model.values()[0],
        -1.75,
    );
    let [a, b] = fit(builder().global_batch_size(4).gradient_clip_val(1.0), three_and_four(), numbers(4))
        .model
        .values();
    assert_near(a, -0.6);
    assert_near(b, -0.8);
    assert_eq!(fit(builder().global_batch_size(4), tied(), numbers(8)).model.values(), [-7.5, -7.5]);
}

#[test]
fn token_weights_clipping_and_ties_hold_under_ddp() {
    assert_weights_clipping_and_ties_hold(two_ranks);
}

#[test]
fn token_weights_clipping_and_ties_hold_under_ddp_spawn() {
    assert_weights_clipping_and_ties_hold(|| two_ranks().strategy("ddp_spawn"));
}

#[test]
fn token_weights_clipping_and_ties_hold_under_ddp2() {
    assert_weights_clipping_and_ties_hold(|| two_ranks().strategy("ddp2").num_nodes(2));
}

#[test]
fn token_weights_clipping_and_ties_hold_under_sharded() {
    assert_weights_clipping_and_ties_hold(|| two_ranks().strategy("sharded"));
}

#[test]
fn evaluation_pads_nothing_and_predictions_keep_the_order() -> Result<()> {
    let one_to_five = Source::items((1..=5).collect()).collate(|items: Batch, _| items);
    let task = steady().validated(|_, batch, step| {
        step.log("mean", batch.iter().sum::<usize>() as f64 / batch.len() as f64);
        Ok(())
    });
    let model = fit(two_ranks(), steady(), numbers(2)).model;
    for size in [1, 2] {
        let mut trainer = two_ranks().batch_size(size).build()?;
        assert_eq!(trainer.validate(task.clone(), &model, &one_to_five)?["mean"], 3.0);
        assert_eq!(trainer.predict(steady(), &model, &one_to_five)?, [1, 2, 3, 4, 5]);
        assert_eq!(trainer.predict(steady(), &model, shards(&[3, 2]))?, [0, 100, 1, 101, 2]);
    }
    assert_matches_scikit_learn(two_ranks().batch_size(2))
}

#[test]
fn uneven_streams_end_together_with_each_item_once() -> Result<()> {
    for (lengths, expected) in [
        ([3, 2], [vec![0, 100], vec![1, 101], vec![2]]),
        ([3, 0], [vec![0], vec![1], vec![2]]),
        ([0, 3], [vec![100], vec![101], vec![102]]),
    ] {
        let task = steady();
        let own = task.clone();
        let mut trainer = two_ranks()
            .max_epochs(1)
            .callback(each_step(move |ctx, _| Ok(ctx.all_gather(own.seen())?.concat())))
            .build()?;
        let fitted = trainer.fit(task, shards(&lengths).num_workers(1))?;
        assert_eq!((fitted.progress.global_step(), fitted.model.values()), (3, [-3.0, 0.0]));
        assert_eq!(by_step(notes::<Vec<(u64, Batch)>>(&trainer).pop().unwrap()), expected);
    }
    Ok(())
}

#[test]
fn metrics_meet_by_name() {
    let task = script(|pair, _, step| {
        let logs = [[("a", 1.0), ("b", 2.0)], [("c", 9.0), ("a", 3.0)]][step.rank()];
        for (name, value) in logs {
            step.log(name, value);
        }
        if step.rank() == 1 {
            step.track("d", fulmen::metrics::Mean::default(), Tensor::from_floats([4.0], step.device()));
        }
        Ok(pair.slope(1.0).into())
    });
    assert_eq!(
        fit(two_ranks(), task, numbers(2)).metrics.iter().collect::<Vec<_>>(),
        [("a", 2.0), ("b", 2.0), ("c", 9.0), ("d", 4.0)]
    );
}

#[test]
fn a_skipping_rank_applies_the_others_gradient() {
    let one_skips =
        script(|pair, _, step| Ok(if step.rank() == 0 { Loss::skip() } else { pair.slope(2.0).into() }));
    assert_eq!(fit(two_ranks(), one_skips, numbers(2)).model.values(), [-2.0, 0.0]);
    let both_skip = fit(two_ranks(), script(|_, _, _| Ok(Loss::skip())), numbers(2));
    assert_eq!((both_skip.model.values(), both_skip.progress.global_step()), ([0.0, 0.0], 1));
}

#[test]
fn a_parameter_that_some_or_no_ranks_use_needs_no_flag() {
    // `b` gets a gradient of 4 on rank 1 in the first step, and then none, so it must not decay.
    let task = script(|pair, batch, _| {
        Ok((if batch[0] == 1 { pair.a.val() + pair.b.val() * 4.0 } else { pair.slope(1.0) }).into())
    });
    let decaying = task.optimized(|| Optimization::sgd(1.0).weight_decay(0.5));
    assert_eq!(fit(two_ranks(), decaying, numbers(4)).model.values(), [-1.5, -2.0]);
}

#[test]
fn ranks_start_from_the_weights_of_rank_0() {
    let by_process = |device: &Device| {
        let weight = || burn::module::Param::from_data([std::process::id() as f32], device);
        Pair { a: weight(), b: weight() }
    };
    let task = Script::new(by_process, |pair, _, step| {
        assert_eq!(pair.values()[1] == std::process::id() as f32, step.rank() == 0);
        Ok(pair.slope(1.0).into())
    });
    assert_eq!(fit(two_ranks(), task, numbers(2)).task.seen().len(), 1);
}

/// Batch norm of the items themselves. Its running mean moves a tenth of the way to a micro-batch's mean.
fn normalizing(draws_from_step: u64) -> Script<BatchNorm> {
    Script::new(
        |device| BatchNormConfig::new(1).init(device),
        move |norm, batch, step| {
            let items: Vec<_> = batch.iter().map(|&item| item as f32).collect();
            let output =
                norm.forward(Tensor::<1>::from_floats(items.as_slice(), step.device()).unsqueeze_dim::<2>(1));
            let draws = step.progress().global_step() >= draws_from_step;
            let noise = if draws { output.random_like(Distribution::Default) } else { output.ones_like() };
            Ok((output * noise).mean().into())
        },
    )
}

#[test]
fn buffers_follow_the_weighted_mean_of_the_replicas() {
    for builder in [two_ranks(), quiet().strategy("dp").devices(2)] {
        // The micro-batches are 0, 1, 2 and 3, 4, whose weighted mean is that of all five.
        let norm = fit(builder.global_batch_size(5), normalizing(u64::MAX), numbers(5)).model;
        assert_near(norm.running_mean.value().into_scalar::<f32>(), 0.2);
    }
}

#[test]
fn threads_draw_the_same_numbers_as_processes_even_when_the_drawing_starts_late() {
    for first_draw in [0, 3] {
        let run = |builder: TrainerBuilder| {
            values(&fit(builder.global_batch_size(6), normalizing(first_draw), numbers(36)).model)
        };
        assert_eq!(run(quiet().strategy("dp").devices(2)), run(two_ranks()));
    }
}

#[test]
fn a_cut_at_any_step_resumes_to_the_same_bits_under_ddp() -> Result<()> {
    let configure = |builder: TrainerBuilder| builder.strategy("ddp").devices(2).global_batch_size(6);
    assert_resumes_exactly(tempfile::tempdir()?.path(), configure, noisy::data())
}

#[test]
fn a_schedule_judges_the_score_of_rank_0() {
    struct OwnScore;

    impl Callback for OwnScore {
        fn on_train_batch_end(&mut self, ctx: &mut Context, _: &fulmen::StepReport) -> Result<()> {
            // It stalls on rank 0 and improves on rank 1.
            ctx.log("score", -((ctx.rank() as u64 * ctx.progress().global_step()) as f64));
            Ok(())
        }
    }

    let task = steady().optimized(|| {
        Optimization::sgd(1.0).plateau(fulmen::optim::Plateau::min("score").patience(0).factor(0.5))
    });
    let fitted = fit(two_ranks().val_check_interval(1).callback(OwnScore), task, (numbers(8), numbers(2)));
    assert_eq!(fitted.model.values()[0], -2.75);
}

#[test]
fn replicas_stay_equal_through_an_overflow_on_one_rank_and_stochastic_rounding() {
    let task = script(|pair, batch, _| Ok(pair.slope(if batch[0] == 3 { 1e4 } else { 0.3 }).into()));
    let builder = two_ranks().precision(fulmen::options::Precision::True16).stochastic_rounding(true);
    let [a, _] = fit(builder, task, numbers(40)).model.values();
    assert!((a + 19.0 * 0.3).abs() < 0.05, "{a}");
}
