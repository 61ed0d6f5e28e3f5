//! Spawned ranks that die at chosen points.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use fulmen::callbacks::{LambdaCallback, ModelCheckpoint};
use fulmen::data::{Bookmark, Cursor, Items, Stream};
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen::{Stage, StopReason, TrainerBuilder};

use super::ledger::{self, Net, assert_same_run};
use crate::support::manual::varied;
use crate::support::noisy::{self, values};
use crate::support::process::{part, run_part, signal_self};
use crate::support::*;

const STEPS: u64 = 12;

/// The rank that this process was launched as.
static LAUNCHED: OnceLock<usize> = OnceLock::new();

/// Rank 1 dies in step 2, rank 2 in step 4, which ends an epoch, and rank 3 in step 8.
fn die_if_due(place: &str, step: u64) {
    let is_here = part().is_some_and(|(name, _)| name.split(' ').next() == Some(place));
    if is_here && LAUNCHED.get().is_some_and(|&rank| rank > 0 && step >= 1 << rank) {
        signal_self(libc::SIGKILL);
    }
}

fn mortal(builder: TrainerBuilder) -> TrainerBuilder {
    let at = |place: &str, ctx: &Context, ahead| {
        die_if_due(place, ctx.progress().global_step() + ahead);
        Ok(())
    };
    let callback = LambdaCallback::new()
        .setup(move |ctx| {
            LAUNCHED.get_or_init(|| ctx.rank());
            at("setup", ctx, if LAUNCHED.get() == Some(&1) { 2 } else { 0 })
        })
        .on_train_batch_start(move |ctx| at("batch_start", ctx, 1).and(ctx.barrier().map_err(Into::into)))
        .on_after_backward(move |ctx| at("backward", ctx, 1))
        .on_before_optimizer_step(move |ctx, _| at("update", ctx, 1))
        .on_after_optimizer_step(move |ctx| at("updated", ctx, 1))
        .on_evaluation_batch_end(move |ctx, _| at("validated", ctx, 0))
        .on_train_epoch_end(move |ctx| at("epoch_end", ctx, 0))
        .on_save_checkpoint(move |ctx| at("save", ctx, 0).map(|()| None))
        .on_step_end(|ctx, _| {
            let ranks = ctx.all_gather(ctx.rank())?;
            assert!(ranks.len() == ctx.world_size() && ranks.is_sorted());
            Ok(())
        });
    builder.callback(callback)
}

/// Runs `body` in a job of its own, in which [`mortal`] ranks die at `place`.
fn dying_at(place: &str, body: impl FnOnce() -> Result<()>) -> Result<()> {
    if part().is_some() {
        return body();
    }
    run_part(place, tempfile::tempdir()?.path()).assert_success();
    Ok(())
}

fn task() -> Script<Net> {
    ledger::task(Duration::ZERO, |step| match step.stage() {
        Stage::Fit => die_if_due("step", step.progress().global_step() + 1),
        _ => die_if_due("validation", step.progress().global_step()),
    })
}

fn data(is_stream: bool) -> Data<Batch> {
    if is_stream {
        (shards(&[9, 2, 8, 5, 8, 3]).num_workers(2), shards(&[7, 1, 6])).into()
    } else {
        (numbers(43).shuffle(), numbers(29)).into()
    }
}

/// Each case is a place to die at, and then any variations.
fn survives(cases: &[&str]) -> Result<()> {
    let train = |case: &str, builder: TrainerBuilder| {
        let mut task = task();
        if case.contains("phases") {
            let phase = |only| (only, Optimization::sgd(0.05).momentum(0.8).only(only));
            task = task.optimized(move || Optimization::phases([phase("input"), phase("output")]));
        }
        let builder = builder.callback(ModelCheckpoint::min("val_loss").save_top_k(2));
        let (mut trainer, data) = (builder.build()?, data(case.contains("stream")));
        if case.contains("manual") {
            trainer.fit(task.manual(varied), data).map(drop)
        } else {
            trainer.fit(task, data).map(drop)
        }
    };
    if let Some((case, folder)) = part() {
        let builder = mortal(ledger::builder(&folder.join("broken"), STEPS)).min_ranks(1);
        let builder = match case.split(' ').nth(1) {
            Some("ddp2") => builder.strategy("ddp2").num_nodes(4).devices(2),
            Some("pipeline") => builder.strategy("pipeline").devices(8).pipeline_devices(2),
            Some("ddp_spawn") => builder.strategy("ddp_spawn").devices(4),
            Some("buckets") => builder.devices(4).bucket_cap_mb(1e-6).accumulate_grad_batches(2),
            _ => builder.devices(4),
        };
        let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).try_init();
        return Ok(train(&case, builder)?);
    }
    for case in cases {
        let folder = tempfile::tempdir()?;
        train(case, ledger::builder(&folder.path().join("unbroken"), STEPS))?;
        let outcome = run_part(case, folder.path());
        outcome.assert_success();
        let losses = if case.starts_with("setup") { 1 } else { 3 };
        assert_eq!(outcome.stderr.matches("is lost").count(), losses, "{case}:\n{}", outcome.stderr);
        assert_same_run(&folder.path().join("broken"), &folder.path().join("unbroken"));
    }
    Ok(())
}

#[test]
fn ranks_may_die_anywhere_in_a_step() -> Result<()> {
    survives(&["setup", "batch_start", "step", "backward", "update", "updated"])
}

#[test]
fn ranks_may_die_in_a_validation_or_a_save() -> Result<()> {
    survives(&["validation", "validated", "epoch_end", "save"])
}

#[test]
fn the_partitions_of_a_stream_go_to_the_survivors() -> Result<()> {
    survives(&["step stream", "updated stream", "validation stream", "epoch_end stream"])
}

#[test]
fn a_survivor_seeks_to_its_own_bookmarks() -> Result<()> {
    /// The partition, the offset and the bookmark's offset of each cursor.
    static OPENED: Mutex<Vec<(usize, u64, Option<u64>)>> = Mutex::new(Vec::new());
    struct Offsets;

    impl Stream for Offsets {
        type Item = usize;

        fn partitions(&self) -> usize {
            2
        }

        fn open(&self, Cursor { partition, offset, bookmark, .. }: Cursor) -> Result<Items<usize>> {
            OPENED.lock().unwrap().push((partition, offset, bookmark.map(|it| it.offset)));
            Ok(Box::new((offset as usize..99).map(Ok)))
        }

        fn bookmark(&self, &offset: &usize) -> Option<Bookmark> {
            Some(Bookmark { offset: offset as u64, ..Bookmark::default() })
        }
    }

    dying_at("backward", || {
        let mut trainer =
            mortal(quiet()).devices(2).min_ranks(1).global_batch_size(8).max_steps(3).build()?;
        trainer.fit(steady(), Source::stream(Offsets).collate(|items, _| items))?;
        // Only the lost rank knew its partition's bookmark, since nothing has been saved.
        assert_eq!(*OPENED.lock().unwrap(), [(0, 0, None), (0, 4, Some(3)), (1, 4, None)]);
        Ok(())
    })
}

#[test]
fn a_step_that_gathers_gets_a_warning_when_a_rank_is_lost() -> Result<()> {
    dying_at("backward", || {
        let task = script(|pair, _, step| Ok(step.gather(pair.a.val())?.tensor.mean().into()));
        let mut trainer =
            mortal(quiet()).devices(2).min_ranks(1).global_batch_size(2).max_steps(3).build()?;
        let (fitted, warnings) = diagnostics(|| trainer.fit(task, numbers(6)));
        assert_eq!(fitted?.progress.global_step(), 3);
        assert_eq!(warnings.matches("`step.gather` spans other items").count(), 1, "{warnings}");
        Ok(())
    })
}

#[test]
fn a_phase_that_has_updated_is_not_repeated() -> Result<()> {
    survives(&["updated phases", "step phases"])
}

#[test]
fn manual_updates_go_on_with_the_survivors() -> Result<()> {
    survives(&["batch_start manual", "step manual", "updated manual"])
}

#[test]
fn every_strategy_with_whole_replicas_survives() -> Result<()> {
    survives(&["step ddp2", "step pipeline", "step ddp_spawn", "step buckets", "backward buckets"])
}

#[test]
fn the_survivors_keep_equal_weights_in_every_precision() -> Result<()> {
    let Some((case, _)) = part() else {
        for precision in ["32-true", "16-mixed", "bf16-mixed", "bf16-true"] {
            run_part(&format!("backward {precision}"), tempfile::tempdir()?.path()).assert_success();
        }
        return Ok(());
    };
    let precision: Precision = serde_json::from_value(case.split_once(' ').unwrap().1.into())?;
    let compare = each_step(|ctx, _| {
        let all = ctx.all_gather(values(ctx.model::<noisy::Net>().unwrap()))?;
        assert!(all.iter().all(|theirs| *theirs == all[0]));
        Ok(ctx.world_size())
    });
    let builder = mortal(quiet()).devices(4).min_ranks(2).precision(precision).max_steps(6);
    let mut trainer = builder.callback(compare).build()?;
    trainer.fit(noisy::task(), (numbers(48).batch_size(4), numbers(7)))?;
    assert_eq!(notes::<usize>(&trainer), [4, 3, 3, 2, 2, 2]);
    Ok(())
}

#[test]
fn synchronized_batch_norm_spans_the_whole_batch_with_fewer_ranks() -> Result<()> {
    use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
    use fulmen::kernels::Tuned;

    dying_at("backward", || {
        let train = |builder: TrainerBuilder| -> Result<_> {
            let model = |device: &Device| {
                (LinearConfig::new(2, 1).with_bias(false).init(device), BatchNormConfig::new(1).init(device))
            };
            let task = Script::new(model, |(linear, norm): &(Linear, BatchNorm), batch, step| {
                let (x, y) = noisy::features(&batch, step.device());
                Ok((norm.tuned(linear.forward(x)) - y).square().mean().into())
            });
            let mut trainer = builder.global_batch_size(12).max_steps(6).build()?;
            Ok(values(&trainer.fit(task.optimized(|| Optimization::sgd(0.1)), numbers(72))?.model))
        };
        let alone = train(quiet())?;
        noisy::assert_close(&train(mortal(quiet()).devices(4).min_ranks(2).sync_batchnorm(true))?, &alone);
        Ok(())
    })
}

#[test]
fn later_runs_of_the_program_go_on_with_the_survivors() -> Result<()> {
    dying_at("validation", || {
        let mut trainer = mortal(quiet()).devices(3).min_ranks(1).max_steps(3).build()?;
        let fitted = trainer.fit(task(), (numbers(9), numbers(5)))?;
        assert_eq!(trainer.predict(task(), &fitted.model, numbers(11))?, Vec::from_iter(0..11));
        Ok(())
    })
}

#[test]
fn too_few_survivors_end_the_job_and_the_same_command_resumes_it() -> Result<()> {
    let train = |builder: TrainerBuilder| builder.build()?.fit(task(), data(false));
    let Some((_, folder)) = part() else {
        let folder = tempfile::tempdir()?;
        let outcome = run_part("step", folder.path());
        let cause = "rank 3 failed: its process was killed";
        assert!(
            outcome.stderr.contains(cause) && outcome.stderr.contains("min_ranks = 2"),
            "{}",
            outcome.stderr
        );
        run_part("nowhere", folder.path()).assert_success();
        train(ledger::builder(&folder.path().join("unbroken"), STEPS))?;
        assert_same_run(&folder.path().join("broken"), &folder.path().join("unbroken"));
        return Ok(());
    };
    Ok(train(mortal(ledger::builder(&folder.join("broken"), STEPS)).devices(4).min_ranks(2)).map(drop)?)
}

#[test]
fn an_error_of_a_step_is_not_survived() -> Result<()> {
    let failing = script(
        |pair, batch, _| if batch == [4] { anyhow::bail!("a bad item") } else { Ok(pair.slope(1.0).into()) },
    );
    assert_fails(
        quiet().devices(3).min_ranks(1).max_steps(3).build()?.fit(failing, numbers(9)),
        &["a bad item"],
    );
    Ok(())
}

#[test]
fn a_worker_that_gets_a_signal_leaves_unless_it_is_needed() -> Result<()> {
    let Some((_, folder)) = part() else {
        run_part("signals", tempfile::tempdir()?.path()).assert_success();
        return Ok(());
    };
    let preempt = each_step(|ctx, _| {
        if ctx.rank() == 1 && ctx.progress().global_step() % 3 == 0 {
            signal_self(libc::SIGTERM);
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    });
    let mut trainer =
        silent().run_dir(&folder).devices(3).min_ranks(2).max_steps(20).callback(preempt).build()?;
    match trainer.fit(steady(), numbers(99)) {
        Err(fulmen::Error::Signal(libc::SIGTERM)) => {
            assert!(fulmen_collectives::Cluster::detect()?.is_some())
        }
        fitted => {
            let fitted = fitted?;
            assert_eq!(
                (fitted.stop_reason, fitted.model.values()[0]),
                (StopReason::Signal(libc::SIGTERM), -6.0)
            );
            assert!(fitted.last_checkpoint.is_some());
        }
    }
    Ok(())
}

#[test]
fn a_signal_to_a_nodes_first_rank_counts_for_the_node() -> Result<()> {
    let preempt = each_step(|ctx, _| {
        if ctx.rank() == 2 {
            signal_self(libc::SIGTERM);
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    });
    let mut trainer = quiet().num_nodes(2).devices(2).min_ranks(3).max_steps(20).callback(preempt).build()?;
    assert_eq!(trainer.fit(steady(), numbers(99))?.stop_reason, StopReason::Signal(libc::SIGTERM));
    Ok(())
}
