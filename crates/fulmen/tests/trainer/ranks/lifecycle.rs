//! How a job starts, stops and fails.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fulmen::callbacks::EarlyStopping;
use fulmen::prelude::*;
use fulmen::{Error, StopReason};

use super::two_ranks;
use crate::resume::{continuing, interrupted};
use crate::support::noisy::{self, last_weights, values};
use crate::support::process::{part, run_part, signal_self};
use crate::support::*;

fn append(dir: &Path, name: &str, line: impl std::fmt::Display) {
    let mut file = fs::File::options().create(true).append(true).open(dir.join(name)).unwrap();
    file.write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn lines(dir: &Path, name: &str) -> Vec<String> {
    let mut lines: Vec<_> =
        fs::read_to_string(dir.join(name)).unwrap_or_default().lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

#[test]
fn the_caller_of_ddp_spawn_holds_the_trained_weights_and_alone_goes_on() -> Result<()> {
    let Some((strategy, dir)) = part() else {
        for (strategy, processes) in [("ddp_spawn", 1), ("ddp", 2)] {
            let dir = tempfile::tempdir()?;
            run_part(strategy, dir.path()).assert_success();
            assert_eq!(lines(dir.path(), "after").len(), processes, "{strategy}");
        }
        return Ok(());
    };
    let builder = silent().run_dir(dir.join("run")).strategy(&strategy).devices(2).max_epochs(1);
    let mut trainer = builder.limit_train_batches(10).limit_val_batches(10).build()?;
    let loader = numbers(200).batch_size(4);
    let fitted = trainer.fit(noisy::task(), (loader.clone(), loader.clone()))?;
    let held = trainer.test(noisy::task(), &fitted.model, &loader)?;
    let saved = trainer.test(noisy::task(), "last", &loader)?;

    append(&dir, "after", "here");
    assert_eq!((fitted.progress.global_step(), held["test_loss"]), (10, saved["test_loss"]));
    let blank = noisy::Net::new(6, 0.0, &Device::flex());
    let from_disk =
        fulmen::checkpoint::Checkpoint::open(fitted.last_checkpoint.unwrap())?.load_into(blank)?;
    assert_eq!(values(&from_disk), values(&fitted.model));
    let untrained = quiet().max_steps(0).build()?.fit(noisy::task(), &loader)?.model;
    assert_ne!(values(&untrained), values(&fitted.model));
    Ok(())
}

#[test]
fn early_stopping_stops_all_ranks_at_one_epoch() -> Result<()> {
    // Rank 1's own score never stalls, but the mean over both does from epoch 2 on.
    let task = steady().validated(|_, _, step| {
        let epoch = step.progress().epoch() as f64;
        step.log("val_loss", if step.rank() == 1 { -epoch } else { epoch - 2.0 * epoch.min(2.0) });
        Ok(())
    });
    let epochs = each_step(|ctx, _| Ok(ctx.all_gather(ctx.progress().epoch())?));
    let builder =
        two_ranks().strategy("ddp_spawn").max_epochs(50).limit_train_batches(10).limit_val_batches(10);
    let mut trainer = builder.callback(EarlyStopping::default()).callback(epochs).build()?;
    trainer.fit(task, (numbers(64), numbers(64)))?;
    assert_eq!(notes::<Vec<u64>>(&trainer).last(), Some(&vec![6, 6]));
    Ok(())
}

#[test]
fn a_fraction_is_of_each_ranks_batches() -> Result<()> {
    let task = steady().validated(|_, batch, step| {
        step.log("val_item", batch[0] as f64);
        Ok(())
    });
    let builder =
        || two_ranks().strategy("ddp_spawn").max_epochs(1).limit_train_batches(0.2).limit_val_batches(0.2);
    assert_refused(
        builder().build()?.fit(steady(), (numbers(64), numbers(8))),
        &["limit_val_batches = 0.2", "4 batches"],
    );
    let fitted = builder().build()?.fit(task, (numbers(64), numbers(64)))?;
    assert_eq!((fitted.task.slices().concat(), fitted.metrics["val_item"]), (vec![0, 2, 4, 6, 8, 10], 5.5));
    Ok(())
}

#[test]
fn hooks_have_collectives_and_one_ranks_request_stops_all() -> Result<()> {
    let talk = each_step(|ctx, _| {
        ctx.barrier()?;
        if ctx.rank() == 3 {
            ctx.request_stop("rank 3 is done");
        }
        Ok((ctx.broadcast(ctx.rank() + 7)?, ctx.all_gather((ctx.local_rank(), ctx.world_size()))?))
    });
    let mut trainer = two_ranks().num_nodes(2).callback(talk).build()?;
    assert_eq!(
        trainer.fit(steady(), numbers(64))?.stop_reason,
        StopReason::Requested("rank 3 is done".into())
    );
    assert_eq!(notes::<(usize, Vec<(usize, usize)>)>(&trainer), [(7, vec![(0, 4), (1, 4), (0, 4), (1, 4)])]);
    assert_refused(
        two_ranks().build()?.fit(steady(), numbers(2)),
        &["2 node(s)", "same devices and num_nodes"],
    );
    Ok(())
}

struct Downloaded(PathBuf);

impl DataModule for Downloaded {
    type Batch = Batch;

    fn prepare_data(&self) -> Result<()> {
        std::thread::sleep(Duration::from_millis(100));
        append(&self.0, "prepared", "once");
        Ok(())
    }

    fn train_loader(&self) -> Result<DataLoader<Batch>> {
        Ok(numbers(lines(&self.0, "prepared").len()))
    }
}

#[test]
fn data_is_prepared_once_a_node_before_any_rank_loads_it() -> Result<()> {
    let Some((_, dir)) = part() else {
        run_part("prepare", tempfile::tempdir()?.path()).assert_success();
        return Ok(());
    };
    let (data, mut trainer) =
        (Data::module(Downloaded(dir.clone())), two_ranks().num_nodes(2).max_epochs(1).build()?);
    trainer.fit(steady(), &data)?;
    assert_eq!((trainer.fit(steady(), &data)?.progress.items(), lines(&dir, "prepared").len()), (2, 2));
    Ok(())
}

#[test]
fn sigterm_to_either_rank_stops_all_at_one_step_and_resumes_exactly() -> Result<()> {
    let Some((_, root)) = part() else {
        run_part("signals", tempfile::tempdir()?.path()).assert_success();
        return Ok(());
    };
    let builder = |name: &str| continuing(&root.join(name)).strategy("ddp").devices(2).global_batch_size(6);
    builder("unbroken").max_steps(12).build()?.fit(noisy::task(), noisy::data())?;
    for rank in [0, 1] {
        let name = rank.to_string();
        let stopped = interrupted(builder(&name), rank, libc::SIGTERM)?;
        assert_eq!(
            (stopped.stop_reason, stopped.progress.global_step()),
            (StopReason::Signal(libc::SIGTERM), 6)
        );
        interrupted(builder(&name), rank, libc::SIGTERM)?;
        assert!(last_weights(&root.join(&name)) == last_weights(&root.join("unbroken")));
    }
    Ok(())
}

/// Notes each rank's exception.
struct Witness(PathBuf);

impl Callback for Witness {
    fn on_exception(&mut self, ctx: &mut Context, error: &Error) -> Result<()> {
        append(&self.0, "exceptions", format!("{}: {error}", ctx.rank()));
        Ok(())
    }
}

#[test]
fn a_failing_rank_ends_the_job_with_its_name_and_cause() -> Result<()> {
    if let Some((part, dir)) = part() {
        let [strategy, victim, fate] =
            part.split(' ').map(str::to_owned).collect::<Vec<_>>().try_into().unwrap();
        let task = script(move |pair, _, step| match fate.as_str() {
            _ if step.rank().to_string() != victim || step.progress().global_step() < 3 => {
                Ok(pair.slope(1.0).into())
            }
            "error" => anyhow::bail!("bad luck"),
            "panic" => panic!("bad luck"),
            _ => {
                signal_self(libc::SIGKILL);
                unreachable!("SIGKILL does not return")
            }
        });
        quiet().strategy(&strategy).devices(3).callback(Witness(dir)).build()?.fit(task, numbers(64))?;
        return Ok(());
    }
    for strategy in ["ddp", "ddp_spawn", "sharded"] {
        for (victim, fate, cause) in [
            (1, "error", "bad luck"),
            (2, "panic", "bad luck"),
            (0, "error", "bad luck"),
            (1, "kill", "SIGKILL"),
            (0, "kill", ""),
        ] {
            let (dir, start) = (tempfile::tempdir()?, Instant::now());
            // This returns only when no process of the job is left, and its memory has no name to outlive them.
            let outcome = run_part(&format!("{strategy} {victim} {fate}"), dir.path());
            assert!(
                !outcome.status.success() && start.elapsed() < Duration::from_secs(10),
                "{}",
                outcome.stderr
            );

            let exceptions = lines(dir.path(), "exceptions");
            assert_eq!(exceptions.len(), if fate == "kill" { 2 } else { 3 }, "{exceptions:?}");
            for line in exceptions {
                let names_the_rank = line.starts_with(&format!("{victim}: "))
                    || line.contains(&format!("rank {victim} failed"));
                assert!(names_the_rank && line.contains(cause), "{strategy} {victim} {fate}: {line}");
            }
        }
    }
    Ok(())
}

#[test]
fn ranks_that_differ_are_refused_with_the_difference() -> Result<()> {
    let Some((difference, dir)) = part() else {
        for (difference, named) in [
            ("option", "`max_steps`: rank 0 has 1, and rank 1 has 2"),
            ("model", "rank 0 has `input.weight` [2, 1], and rank 1 has `input.weight` [2, 2]"),
            ("data", "rank 0 has 10 items"),
            ("rate", "and rank 1 has Sgd at 2"),
        ] {
            let outcome = run_part(difference, tempfile::tempdir()?.path());
            assert!(!outcome.status.success() && outcome.stderr.contains(named), "{}", outcome.stderr);
        }
        return Ok(());
    };
    // Rank 0 gets here first, since it starts the other.
    append(&dir, "arrivals", "here");
    let arrival = lines(&dir, "arrivals").len();
    let [steps, width, items, rate] =
        ["option", "model", "data", "rate"].map(|name| if name == difference { arrival } else { 1 });
    let task = Script::new(move |device| noisy::Net::new(width, 0.0, device), |_, _, _| panic!("a step ran"));
    two_ranks()
        .max_steps(steps as u64)
        .build()?
        .fit(task.optimized(move || Optimization::sgd(rate as f64)), numbers(10 * items))?;
    Ok(())
}

#[test]
fn a_rank_that_never_arrives_is_named_after_the_timeout() -> Result<()> {
    if part().is_none() {
        let outcome = run_part("stuck", tempfile::tempdir()?.path());
        assert!(
            !outcome.status.success() && outcome.stderr.contains("ranks [1] did not reach"),
            "{}",
            outcome.stderr
        );
        return Ok(());
    }
    let task = script(|pair, _, step| {
        while step.rank() == 1 {
            std::thread::park();
        }
        Ok(pair.slope(1.0).into())
    });
    two_ranks().collective_timeout(Duration::from_secs(3)).build()?.fit(task, numbers(2))?;
    Ok(())
}
