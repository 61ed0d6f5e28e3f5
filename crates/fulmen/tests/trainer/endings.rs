//! A run ends promptly, and with the true cause.

use std::fs;
use std::path::Path;
use std::time::Duration;

use burn::module::Param;
use fulmen::callbacks::{EarlyStopping, LambdaCallback, WeightAveraging};
use fulmen::checkpoint::Checkpoint;
use fulmen::options::{ClipAlgorithm, Precision};
use fulmen::prelude::*;
use fulmen::{Stage, StopReason, TrainerBuilder};

use crate::resume::{continuing, interrupted};
use crate::support::noisy::{self, last_weights};
use crate::support::process::{part, run_part, run_part_under, signal_self};
use crate::support::*;

/// Signals the last rank after the third batch of the validation at `step`, and counts the batches after it.
fn signal_in_validation(step: u64) -> LambdaCallback {
    LambdaCallback::new().on_evaluation_batch_end(move |ctx, pass| {
        if pass.stage == Stage::Validate && ctx.progress().global_step() == step {
            anyhow::ensure!(pass.batches_done <= 4, "the signal was not heeded");
            if pass.batches_done == 3 && ctx.rank() + 1 == ctx.world_size() {
                signal_self(libc::SIGTERM);
                // Another thread may be the one that handles it.
                std::thread::sleep(Duration::from_millis(200));
            }
        }
        Ok(())
    })
}

#[test]
fn a_signal_cuts_a_long_validation_short_and_the_resume_is_exact() -> Result<()> {
    let Some((strategy, root)) = part() else {
        for strategy in ["single", "sharded"] {
            run_part(strategy, tempfile::tempdir()?.path()).assert_success();
        }
        return Ok(());
    };
    let devices = if strategy == "single" { 1 } else { 2 };
    let run = |dir: &Path, signal_at: u64| {
        let own = LambdaCallback::new().on_train_batch_end(|ctx, _| {
            Ok(ctx.save_checkpoint(&format!("at-{}", ctx.progress().global_step()))?)
        });
        let builder = continuing(dir).strategy(&strategy).devices(devices).global_batch_size(6).max_steps(8);
        let builder =
            builder.callback(WeightAveraging::ema(0.5)).callback(EarlyStopping::default()).callback(own);
        builder
            .callback(signal_in_validation(signal_at))
            .build()?
            .fit(noisy::task(), (numbers(22).shuffle(), numbers(80).batch_size(2)))
    };
    let unbroken = root.join("unbroken");
    run(&unbroken, u64::MAX)?;
    // The second is also the run's last step.
    for step in [4, 8] {
        let dir = root.join(step.to_string());
        for _ in 0..2 {
            let stopped = run(&dir, step)?;
            assert_eq!(
                (stopped.stop_reason, stopped.progress.global_step()),
                (StopReason::Signal(libc::SIGTERM), step)
            );
        }
        assert_eq!(run(&dir, u64::MAX)?.stop_reason, StopReason::Limit(Span::Steps(8)));
        for name in ["last", "best", &format!("at-{step}")] {
            let [ours, theirs] = [&dir, &unbroken]
                .map(|run| fs::read(run.join(format!("checkpoints/{name}/model.safetensors"))).unwrap());
            assert!(ours == theirs, "`{name}` differs after a signal at step {step}");
        }
        let [ours, theirs] =
            [&dir, &unbroken].map(|run| fs::read_to_string(run.join("metrics.csv")).unwrap());
        assert_eq!(ours, theirs);
    }
    Ok(())
}

#[test]
fn a_saved_checkpoint_from_inside_a_validation_resumes_with_it() -> Result<()> {
    let mut trainer = quiet().resume(fixture("checkpoint-v2/mid-validation")).max_epochs(2).build()?;
    let fitted = trainer.fit(scoring(&[3.0, 2.0]), (numbers(1), numbers(9)))?;
    assert_eq!(
        (fitted.task.seen().len(), fitted.validated_at, fitted.metrics["val_loss"]),
        (0, Some(2), 2.0)
    );
    Ok(())
}

#[test]
fn a_hangup_saves_and_stops_unless_it_is_ignored() -> Result<()> {
    let Some((name, dir)) = part() else {
        let root = tempfile::tempdir()?;
        run_part_under(&["env", "--default-signal=HUP"], "terminal", &root.path().join("a")).assert_success();
        run_part_under(&["nohup"], "nohup", &root.path().join("b")).assert_success();
        assert!(last_weights(&root.path().join("a")) == last_weights(&root.path().join("b")));
        return Ok(());
    };
    let fitted = interrupted(continuing(&dir), 0, libc::SIGHUP)?;
    assert_eq!(fitted.progress.global_step(), if name == "nohup" { 12 } else { 6 });
    interrupted(continuing(&dir), 0, libc::SIGHUP)?;
    Ok(())
}

#[test]
fn a_run_that_diverges_says_so_and_keeps_its_last_finite_checkpoint() -> Result<()> {
    let task = || {
        script(|pair, _, step| {
            Ok(pair.slope(if step.progress().global_step() < 4 { 1.0 } else { f32::NAN }).into())
        })
    };
    for (saves_every, stops_at) in [(2, 6), (4, 7)] {
        let dir = tempfile::tempdir()?;
        let mut trainer =
            continuing(dir.path()).max_steps(7).checkpoint_every_n_steps(saves_every).build()?;
        let fitted = trainer.fit(task(), numbers(99))?;
        let summary = summary(dir.path());
        assert_eq!(
            (summary["status"].as_str(), summary["global_step"].as_u64()),
            (Some("diverged"), Some(stops_at))
        );
        assert_eq!(Checkpoint::open(dir.path().join("checkpoints/last"))?.progress().global_step(), 4);
        assert_fails(fitted.uninterrupted(), &["`a`", "not finite"]);
        let mended = continuing(dir.path()).max_steps(7).build()?.fit(steady(), numbers(99))?;
        assert_eq!(mended.model.values()[0], -7.0);
    }
    let reason = quiet().max_steps(9).build()?.fit(task(), numbers(99))?.stop_reason.to_string();
    assert!(reason.starts_with("diverged"), "{reason}");
    Ok(())
}

#[test]
fn a_mask_of_infinities_or_a_huge_weight_is_no_divergence() -> Result<()> {
    let model = |device: &Device| Pair {
        a: Param::from_data([0.0, f32::NEG_INFINITY], device),
        b: Param::from_data([0.0, 0.0], device),
    };
    let task =
        Script::new(model, |pair, _, _| Ok((pair.a.val().exp().sum() + pair.b.val().sum() * 1e38).into()));
    assert_eq!(
        quiet().max_steps(3).build()?.fit(task, numbers(9))?.stop_reason,
        StopReason::Limit(Span::Steps(3))
    );
    Ok(())
}

#[test]
fn an_option_that_cannot_act_is_pointed_out() {
    let said = |builder: TrainerBuilder| {
        diagnostics(|| builder.max_steps(1).build().unwrap().fit(steady(), numbers(4)).unwrap()).1
    };
    let by_value = || quiet().gradient_clip_algorithm(ClipAlgorithm::Value);
    for (builder, option) in [
        (quiet().stochastic_rounding(true), "stochastic_rounding"),
        (quiet().stochastic_rounding(true).precision(Precision::MixedBf16), "stochastic_rounding"),
        (by_value(), "gradient_clip_algorithm"),
        (quiet().val_check_interval(2), "val_check_interval"),
    ] {
        let said = said(builder);
        assert!(said.contains(&format!("{option} has no effect")), "{said}");
    }
    let said =
        said(by_value().gradient_clip_val(1.0).stochastic_rounding(true).precision(Precision::TrueBf16));
    assert!(!said.contains("WARN"), "{said}");
}
