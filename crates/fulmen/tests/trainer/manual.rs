//! Manual optimization: a task decides which optimizers step, how often and on what.

use burn::nn::{Linear, LinearConfig};
use fulmen::callbacks::LambdaCallback;
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen::rand::RngExt;
use fulmen::{StepReport, TrainerBuilder};

use crate::ranks::in_shared_folder;
use crate::resume::assert_task_resumes_exactly;
use crate::support::manual::varied;
use crate::support::noisy::{self, assert_close, features, values};
use crate::support::*;

fn a_and_b() -> Optimization {
    Optimization::phases(["a", "b"].map(|it| (it, Optimization::sgd(1.0).only(it))))
}

/// The gradient of the running phase's weight is the mean of the items.
fn two_phases() -> Script {
    let train = |pair: &Pair, batch: Batch, step: &mut Step| {
        let mean = batch.iter().sum::<usize>() as f32 / batch.len() as f32;
        step.log("mean", mean);
        step.count("seen", batch.len() as u64);
        Ok(((pair.a.val() + pair.b.val()) * mean).into())
    };
    script(train).optimized(a_and_b)
}

#[test]
fn a_task_chooses_which_optimizers_step_and_how_often() -> Result<()> {
    let task = two_phases().manual(|updates| {
        let step = updates.context().progress().global_step();
        for phase in [&["a", "a", "b", "a"][..], &[], &["b"]][step as usize] {
            assert!(updates.step(phase)?);
        }
        Ok(())
    });
    let mut trainer =
        quiet().max_epochs(1).callback(each_step(|_, it: &StepReport| Ok(it.updated()))).build()?;
    let fitted = trainer.fit(task, numbers(6).batch_size(2))?;
    assert_eq!(fitted.model.values(), [-3.0 * 0.5, -0.5 - 4.5]);
    assert_eq!(notes::<bool>(&trainer), [true, false, true]);
    let progress = fitted.progress;
    assert_eq!((progress.global_step(), progress.epoch()), (3, 1));
    assert_eq!((progress.items(), progress.counter("seen")), (6, Some(10)));
    Ok(())
}

#[test]
fn other_items_are_cut_weighted_and_clipped_like_the_batch() -> Result<()> {
    let task = || {
        two_phases().manual(|updates| {
            assert_eq!((updates.predict()?, updates.logged("mean")?), (vec![1, 2, 3], None));
            updates.step_on("b", numbers(7).batch_size(3))?;
            assert_eq!((updates.logged("mean")?, updates.logged("other")?), (Some(3.0), None));
            Ok(())
        })
    };
    let fitted = quiet().max_steps(1).build()?.fit(task(), numbers(3).batch_size(3))?;
    assert_eq!(fitted.task.script.slices(), [vec![0, 1, 2], vec![3, 4], vec![5, 6]]);
    assert_near(fitted.model.values()[1], -3.0);
    assert_eq!((fitted.metrics["predicted"], fitted.metrics["mean"]), (1.0, 3.0));
    let clipped =
        quiet().max_steps(1).gradient_clip_val(0.25).build()?.fit(task(), numbers(3).batch_size(3))?;
    assert_near(clipped.model.values()[1], -0.25);
    Ok(())
}

#[test]
fn stepping_each_phase_by_hand_gives_the_bits_of_the_default() -> Result<()> {
    let phases = || {
        let phase = |only| (only, Optimization::adam(0.05).only(only));
        noisy::task().optimized(move || Optimization::phases([phase("input"), phase("output")]))
    };
    let by_hand =
        phases().manual(|it| Ok(["input", "output"].iter().try_for_each(|name| it.step(name).map(drop))?));
    let trainer = || quiet().max_steps(6).precision(Precision::TrueBf16).stochastic_rounding(true).build();
    let expected = trainer()?.fit(phases(), noisy::data())?;
    assert_eq!(values(&trainer()?.fit(by_hand, noisy::data())?.model), values(&expected.model));
    Ok(())
}

#[test]
fn a_repeated_update_draws_new_numbers_and_calls_the_hooks_again() -> Result<()> {
    let (sender, draws) = std::sync::mpsc::channel();
    let task = script(move |pair, _, step| {
        sender.send(step.rng().random::<u64>())?;
        Ok(pair.slope(1.0).into())
    });
    let task = task.manual(|updates| Ok((0..3).try_for_each(|_| updates.step("").map(drop))?));
    let double = LambdaCallback::new().on_before_optimizer_step(|_, gradients| {
        gradients.update(|_, gradient| gradient * 2);
        Ok(())
    });
    let fitted = quiet().max_steps(2).callback(double).build()?.fit(task, numbers(2))?;
    assert_eq!(
        (fitted.model.values()[0], std::collections::BTreeSet::from_iter(draws.try_iter()).len()),
        (-12.0, 6)
    );
    Ok(())
}

#[test]
fn manual_updates_resume_exactly() -> Result<()> {
    for precision in [Precision::True32, Precision::Mixed16] {
        let configure = |builder: TrainerBuilder| builder.precision(precision);
        let task = || noisy::task().manual(varied);
        assert_task_resumes_exactly(task, tempfile::tempdir()?.path(), configure, noisy::data())?;
    }
    Ok(())
}

/// Its result does not depend on how a batch is cut.
fn smooth() -> Script<(Linear, Linear)> {
    let model =
        |device: &Device| (LinearConfig::new(2, 6).init(device), LinearConfig::new(6, 1).init(device));
    let train = |_: &(Linear, Linear), batch: Batch, step: &mut Step| {
        let loss = (step.run_stages::<Tensor<2>>()? - features(&batch, step.device()).1).square().mean();
        step.log("train_loss", &loss);
        Ok(loss.into())
    };
    Script::new(model, train).optimized(|| Optimization::sgd(0.1).momentum(0.8)).staged(|| {
        Stages::with_input(|batch: &Batch, _| features(batch, &Device::flex()).0)
            .stage("0", |net: &(Linear, Linear), x| Ok(net.0.forward(x).tanh()))
            .stage("1", |net, x| Ok(net.1.forward(x)))
            .build()
    })
}

#[test]
fn manual_updates_give_one_result_under_every_strategy() -> Result<()> {
    in_shared_folder(|_| {
        let train = |builder: TrainerBuilder| -> Result<_> {
            let mut trainer = builder.global_batch_size(6).gradient_clip_val(0.5).max_epochs(2).build()?;
            // The last batch has one item, so one rank has none.
            let fitted = trainer.fit(smooth().manual(varied), numbers(19).shuffle().num_workers(1))?;
            assert_eq!((fitted.progress.items(), fitted.progress.global_step()), (38, 8));
            assert_eq!(fitted.progress.counter("rollouts"), Some(38));
            Ok([values(&fitted.model), vec![fitted.metrics["train_loss"] as f32]].concat())
        };
        let expected = train(quiet())?;
        assert_close(&train(quiet().accumulate_grad_batches(3))?, &expected);
        for strategy in ["dp", "pipeline", "ddp", "sharded", "fsdp"] {
            assert_close(&train(quiet().strategy(strategy).devices(2))?, &expected);
        }
        Ok(())
    })
}

#[test]
fn ranks_that_choose_differently_are_refused() -> Result<()> {
    let task = two_phases().manual(|updates| {
        if updates.context().rank() == 1 {
            updates.step("b")?;
        }
        Ok(())
    });
    let outcome = quiet().strategy("ddp").devices(2).build()?.fit(task, numbers(4));
    assert_fails(outcome, &["rank 0 ends the step while rank 1 steps `b` on the global batch"]);
    Ok(())
}

#[test]
fn mistakes_in_optimize_are_named() -> Result<()> {
    let fit = |task| quiet().build()?.fit(task, numbers(2));
    assert_refused(fit(two_phases().manual(|it| Ok(it.step("c").map(drop)?))), &["no phase `c`", "`a`"]);
    assert_refused(
        fit(steady().manual(|it| Ok(it.step("a").map(drop)?))),
        &["no phase `a`", "only optimizer"],
    );
    assert_refused(fit(steady().manual(|it| Ok(it.step_on("", shards(&[2])).map(drop)?))), &["stream"]);
    assert_refused(fit(steady().manual(|it| Ok(it.step_on("", numbers(0)).map(drop)?))), &["empty"]);
    assert_fails(fit(steady().manual(|_| anyhow::bail!("bad luck"))), &["optimize failed: bad luck"]);
    let ignores = script(|_, _, _| anyhow::bail!("bad luck")).manual(|it| it.step("").map(drop).or(Ok(())));
    assert_refused(fit(ignores), &["went on after an error", "bad luck"]);
    Ok(())
}

#[test]
fn a_limit_may_be_in_a_counter_of_a_phase_that_starts_late() -> Result<()> {
    let task = script(|pair, _, step| {
        let phase = step.phase();
        step.count(phase, 1);
        Ok((pair.a.val() + pair.b.val()).into())
    });
    let task = task.optimized(a_and_b).manual(|updates| {
        let is_late = updates.context().progress().global_step() >= 3;
        Ok(updates.step(if is_late { "b" } else { "a" }).map(drop)?)
    });
    let fitted = quiet().stop_after(Span::Counted(2, "b".into())).build()?.fit(task, numbers(9))?;
    assert_eq!(fitted.model.values(), [-3.0, -2.0]);
    Ok(())
}
