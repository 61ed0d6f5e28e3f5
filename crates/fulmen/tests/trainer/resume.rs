//! A resumed run equals an unbroken one.

use std::fs;
use std::path::Path;

use fulmen::prelude::*;
use fulmen::{Fitted, State, StopReason, TrainerBuilder};

use crate::optimization::tied;
use crate::support::noisy::{self, last_weights};
use crate::support::process::{part, run_part, signal_self};
use crate::support::*;

/// A trainer that continues whatever `dir` holds.
pub(crate) fn continuing(dir: &Path) -> TrainerBuilder {
    silent().run_dir(dir).resume("auto").log_every_n_steps(1)
}

/// Stops the noisy task after each of its 12 steps, resumes it, and compares with an unbroken run.
pub(crate) fn assert_resumes_exactly(
    root: &Path,
    configure: impl Fn(TrainerBuilder) -> TrainerBuilder,
    data: Data<Batch>,
) -> Result<()> {
    assert_task_resumes_exactly(noisy::task, root, configure, data)
}

pub(crate) fn assert_task_resumes_exactly<T: Task<Batch = Batch>>(
    task: fn() -> T,
    root: &Path,
    configure: impl Fn(TrainerBuilder) -> TrainerBuilder,
    data: Data<Batch>,
) -> Result<()> {
    let run = |name: &str, steps: u64| -> Result<_> {
        let fitted = configure(continuing(&root.join(name))).max_steps(steps).build()?.fit(task(), &data)?;
        let dir = fitted.run_dir.clone().unwrap();
        Ok((
            last_weights(&dir),
            fs::read_to_string(dir.join("metrics.csv"))?,
            fitted.progress.counter("tokens"),
            fitted.progress.global_step(),
        ))
    };
    let unbroken = run("unbroken", 12)?;
    assert_eq!((unbroken.1.lines().count(), unbroken.3), (13, 12));
    for cut in 0..=12 {
        run(&cut.to_string(), cut)?;
        let resumed = run(&cut.to_string(), 12)?;
        assert!(resumed.0 == unbroken.0, "the weights differ after a cut at step {cut}");
        assert_eq!(
            (resumed.1, resumed.2, resumed.3),
            (unbroken.1.clone(), unbroken.2, 12),
            "cut at step {cut}"
        );
    }
    Ok(())
}

#[test]
fn a_cut_at_any_step_resumes_to_the_same_bits() -> Result<()> {
    assert_resumes_exactly(tempfile::tempdir()?.path(), |builder| builder, noisy::data())
}

#[test]
fn so_does_one_with_accumulation_and_mid_epoch_validation() -> Result<()> {
    let configure =
        |builder: TrainerBuilder| builder.batch_size(3).accumulate_grad_batches(2).val_check_interval(3);
    assert_resumes_exactly(tempfile::tempdir()?.path(), configure, noisy::data())
}

#[test]
fn so_does_a_stream_with_workers() -> Result<()> {
    let data = noisy::data().train(shards(&[9, 4, 7]).batch_size(5).num_workers(2));
    assert_resumes_exactly(tempfile::tempdir()?.path(), |builder| builder, data)
}

#[test]
fn so_does_dp() -> Result<()> {
    assert_resumes_exactly(
        tempfile::tempdir()?.path(),
        |builder| builder.strategy("dp").devices(2),
        noisy::data(),
    )
}

#[test]
fn a_resume_runs_only_what_is_left() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let steps_run = |epochs: u64| -> Result<_> {
        let fitted = continuing(dir.path()).max_epochs(epochs).build()?.fit(steady(), numbers(4))?;
        Ok((fitted.task.slices().len(), fitted.progress.global_step(), fitted.model.values()[0]))
    };
    assert_eq!([steps_run(2)?, steps_run(3)?, steps_run(3)?], [(8, 8, -8.0), (4, 12, -12.0), (0, 12, -12.0)]);
    Ok(())
}

#[test]
fn an_epoch_that_has_become_shorter_ends_without_a_step() -> Result<()> {
    let dir = tempfile::tempdir()?;
    continuing(dir.path()).max_steps(3).build()?.fit(steady(), numbers(5))?;
    let fitted =
        continuing(dir.path()).max_epochs(2).limit_train_batches(2).build()?.fit(steady(), numbers(5))?;
    assert_eq!((fitted.task.slices(), fitted.progress.global_step()), (vec![vec![0], vec![1]], 5));
    Ok(())
}

#[test]
fn steps_logged_after_the_checkpoint_appear_once() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let run = |fails_after: u64| {
        let task = script(move |pair, _, step| {
            anyhow::ensure!(step.progress().global_step() < fails_after, "pre-empted");
            step.log("attempt", fails_after as f64);
            Ok(pair.slope(1.0).into())
        });
        continuing(dir.path()).checkpoint_every_n_steps(5).max_steps(10).build()?.fit(task, numbers(20))
    };
    assert!(run(7).is_err());
    assert_eq!(fs::read_to_string(dir.path().join("metrics.csv"))?.lines().count(), 8);
    run(99)?;
    let rows = (1..=10).map(|step| format!("{step},0,{}", if step <= 5 { 7 } else { 99 }));
    let expected: Vec<_> = ["step,epoch,attempt".to_owned()].into_iter().chain(rows).collect();
    assert_eq!(
        fs::read_to_string(dir.path().join("metrics.csv"))?.replace(".0", "").lines().collect::<Vec<_>>(),
        expected
    );
    Ok(())
}

#[test]
fn a_tied_weight_is_still_tied() -> Result<()> {
    let dir = tempfile::tempdir()?;
    continuing(dir.path()).max_steps(1).build()?.fit(tied(), numbers(4))?;
    assert_eq!(
        continuing(dir.path()).max_steps(2).build()?.fit(tied(), numbers(4))?.model.values(),
        [-7.5, -7.5]
    );
    Ok(())
}

#[test]
fn what_a_hook_unfroze_keeps_training() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let run = |epochs: u64| -> Result<_> {
        let frozen = |device: &Device| {
            let weight = || burn::module::Param::from_data([0.0], device);
            Pair { a: weight(), b: weight().set_require_grad(false) }
        };
        let task = Script::new(frozen, |pair, _, _| Ok((pair.a.val() + pair.b.val()).into()));
        let thaw = each_step(|ctx, _| {
            if ctx.progress().epoch() == 3 {
                ctx.unfreeze("b")?;
            }
            Ok(())
        });
        Ok(continuing(dir.path())
            .max_epochs(epochs)
            .callback(thaw)
            .build()?
            .fit(task, numbers(1))?
            .model
            .values())
    };
    assert_eq!([run(2)?, run(4)?, run(6)?], [[-2.0, 0.0], [-4.0, -1.0], [-6.0, -3.0]]);
    Ok(())
}

/// Sums the weight after each step, in a tensor.
#[derive(Default)]
struct Integral(Option<Tensor<1>>);

impl Callback for Integral {
    fn on_after_optimizer_step(&mut self, ctx: &mut Context) -> Result<()> {
        self.0 = self.0.take().into_iter().chain(ctx.weights().get("a").cloned()).reduce(|sum, a| sum + a);
        Ok(())
    }

    fn on_save_checkpoint(&mut self, _: &mut Context) -> Result<Option<State>> {
        let mut state = State::new(3, &f64::NEG_INFINITY)?;
        state.insert_tensor("sum", self.0.as_ref().unwrap());
        Ok(Some(state))
    }

    fn on_load_checkpoint(&mut self, ctx: &mut Context, state: &State) -> Result<()> {
        assert_eq!(state.read::<f64>(3)?, f64::NEG_INFINITY);
        self.0 = Some(state.tensor("sum", ctx.device())?);
        Ok(())
    }
}

#[test]
fn a_callback_gets_back_its_values_and_tensors() -> Result<()> {
    let dir = tempfile::tempdir()?;
    for (steps, sum) in [(2, -3.0), (4, -10.0)] {
        let mut trainer = continuing(dir.path())
            .max_steps(steps)
            .callback(Integral::default())
            .callback(Integral::default())
            .build()?;
        trainer.fit(steady(), numbers(9))?;
        assert_eq!(trainer.callback::<Integral>().unwrap().0.clone().unwrap().into_scalar::<f32>(), sum);
    }
    Ok(())
}

/// Trains the noisy task for 12 steps, in which `rank` gets `signal` during step 6.
pub(crate) fn interrupted(
    builder: TrainerBuilder,
    rank: usize,
    signal: i32,
) -> Result<Fitted<Script<noisy::Net>>> {
    let interrupt = each_step(move |ctx, _| {
        if ctx.progress().global_step() == 6 && ctx.rank() == rank {
            signal_self(signal);
            // Another thread may be the one that handles it.
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        Ok(())
    });
    Ok(builder.max_steps(12).callback(interrupt).build()?.fit(noisy::task(), noisy::data())?)
}

#[test]
fn a_signal_saves_and_stops_and_afterwards_has_its_usual_effect() -> Result<()> {
    use std::os::unix::process::ExitStatusExt;

    let Some((_, root)) = part() else {
        let outcome = run_part("signals", tempfile::tempdir()?.path());
        assert_eq!(outcome.status.signal(), Some(libc::SIGTERM), "{}", outcome.stderr);
        assert!(outcome.stderr.contains("all resumed"), "{}", outcome.stderr);
        return Ok(());
    };
    continuing(&root.join("unbroken")).max_steps(12).build()?.fit(noisy::task(), noisy::data())?;
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGUSR1] {
        let dir = root.join(signal.to_string());
        let stopped = interrupted(continuing(&dir), 0, signal)?;
        assert_eq!((stopped.stop_reason, stopped.progress.global_step()), (StopReason::Signal(signal), 6));
        assert!(fs::read_to_string(dir.join("summary.json"))?.contains("interrupted"));
        interrupted(continuing(&dir), 0, signal)?;
        assert!(last_weights(&dir) == last_weights(&root.join("unbroken")));
    }
    eprintln!("all resumed");
    signal_self(libc::SIGTERM);
    std::thread::sleep(std::time::Duration::from_secs(30));
    Ok(())
}

#[test]
fn a_changed_option_is_pointed_out_and_a_raised_limit_is_not() -> Result<()> {
    let dir = tempfile::tempdir()?;
    // A configuration that the user put there is not an earlier run.
    fs::write(dir.path().join("config.toml"), "gradient_clip_val = 0.5")?;
    silent().run_dir(dir.path()).gradient_clip_val(0.5).max_steps(1).build()?.fit(steady(), numbers(4))?;
    let mut trainer = continuing(dir.path()).max_steps(2).build()?;
    let (_, said) = diagnostics(|| trainer.fit(steady(), numbers(4)).unwrap());
    assert_eq!(said.matches("WARN").count(), 1, "{said}");
    assert!(said.contains("gradient_clip_val = unset, though the run had 0.5"), "{said}");
    assert_fails(
        quiet().resume(dir.path().to_owned()).build()?.fit(steady(), numbers(4)),
        &["it is a run folder"],
    );
    Ok(())
}

#[test]
fn a_second_fit_of_one_trainer_never_returns_the_first_as_its_own() -> Result<()> {
    let root = tempfile::tempdir()?;
    for (resume, steps) in [("auto", 2), ("last", 4)] {
        let mut trainer = silent().default_root_dir(root.path()).resume(resume).max_steps(steps).build()?;
        trainer.fit(steady(), numbers(4))?;
        assert_refused(trainer.fit(steady(), numbers(4)), &["has finished its fit", "version_0", "run_dir"]);
    }
    Ok(())
}

#[test]
fn a_trainer_continues_a_fit_that_its_caller_finished_early() -> Result<()> {
    let root = tempfile::tempdir()?;
    let mut trainer = silent().default_root_dir(root.path()).resume("auto").max_steps(3).build()?;
    let data = numbers(4);
    let mut fit = trainer.start(steady(), &data)?;
    fit.step()?;
    assert_eq!(fit.finish()?.progress.global_step(), 1);
    assert_eq!(trainer.fit(steady(), data)?.progress.global_step(), 3);
    Ok(())
}
