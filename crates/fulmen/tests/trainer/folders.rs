//! A run never harms files that are not its own.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use fulmen::checkpoint::Checkpoint;
use fulmen::prelude::*;

use crate::resume::continuing;
use crate::support::noisy;
use crate::support::process::{part, run_part_under};
use crate::support::*;

fn last_step(run: &Path) -> u64 {
    Checkpoint::open(run.join("checkpoints/last")).unwrap().progress().global_step()
}

#[test]
fn a_configuration_that_the_user_wrote_is_left_alone() -> Result<()> {
    let printed = silent().build()?.config_toml();
    for text in ["# mine\nrun_dir = \"exp\"\nresume = \"auto\"\n", "max_steps = 2\n", "not TOML", &printed] {
        let dir = tempfile::tempdir()?;
        fs::write(dir.path().join("config.toml"), text)?;
        for steps in [2, 4] {
            continuing(dir.path()).max_steps(steps).build()?.fit(steady(), numbers(9))?;
            assert_eq!(fs::read_to_string(dir.path().join("config.toml"))?, text);
            let resolved = fs::read_to_string(dir.path().join("config.resolved.toml"))?;
            assert!(resolved.contains(&format!("max_steps = {steps}")), "{resolved}");
        }
    }
    Ok(())
}

#[test]
fn so_is_the_runs_own_once_the_user_has_edited_it() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (config, run) = (dir.path().join("config.toml"), |steps| {
        continuing(dir.path()).max_steps(steps).build()?.fit(steady(), numbers(9))
    });
    run(1)?;
    run(2)?;
    let edited = fs::read_to_string(&config)? + "# try a longer run\n";
    assert!(edited.contains("max_steps = 2") && !dir.path().join("config.resolved.toml").exists());
    fs::write(&config, &edited)?;
    run(3)?;
    assert_eq!(fs::read_to_string(&config)?, edited);
    Ok(())
}

#[test]
fn another_programs_summary_is_not_replaced() -> Result<()> {
    let dir = tempfile::tempdir()?;
    fs::write(dir.path().join("summary.json"), "{\"auc\": 0.9}")?;
    assert_refused(
        continuing(dir.path()).max_steps(1).build()?.fit(steady(), numbers(1)),
        &["summary.json", "run_dir"],
    );
    assert_eq!(fs::read_to_string(dir.path().join("summary.json"))?, "{\"auc\": 0.9}");
    Ok(())
}

#[test]
fn files_that_the_user_put_into_a_checkpoint_outlive_it() -> Result<()> {
    for name in ["notes.txt", ".notes"] {
        let dir = tempfile::tempdir()?;
        let run = |epochs| {
            continuing(dir.path()).max_epochs(epochs).build()?.fit(scoring(&[2.0, 1.0]), one_and_one())
        };
        fs::write(run(1)?.best_checkpoint.unwrap().join(name), "mine")?;
        assert_eq!(Checkpoint::open(run(2)?.best_checkpoint.unwrap())?.progress().global_step(), 2);
        assert_eq!(fs::read_to_string(dir.path().join("checkpoints/.displaced/best-1").join(name))?, "mine");
    }
    Ok(())
}

#[test]
fn a_run_saves_on_from_a_checkpoint_that_was_brought_into_its_folder() -> Result<()> {
    const SCORES: [f64; 6] = [6.0, 5.0, 4.0, 3.0, 2.0, 1.0];
    for place in ["start", "checkpoints/start"] {
        let (old, new) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let fitted = continuing(old.path()).max_epochs(4).build()?.fit(scoring(&SCORES), one_and_one())?;
        let start = new.path().join(place);
        fs::create_dir_all(&start)?;
        fs::rename(fitted.last_checkpoint.unwrap(), &start)?;
        let mut trainer = silent().run_dir(new.path()).resume(start).max_epochs(6).build()?;
        let fitted = trainer.fit(scoring(&SCORES), one_and_one())?;
        for saved in [fitted.last_checkpoint, fitted.best_checkpoint] {
            assert_eq!(Checkpoint::open(saved.unwrap())?.progress().global_step(), 6, "{place}");
        }
    }
    Ok(())
}

#[test]
fn a_run_whose_folder_is_taken_fails_and_writes_nothing_there() -> Result<()> {
    let removals: [fn(&Path); _] =
        [|run| fs::remove_dir_all(run).unwrap(), |run| fs::rename(run, run.with_extension("moved")).unwrap()];
    for remove in removals {
        let root = tempfile::tempdir()?;
        let run = root.path().join("run");
        let mut old = continuing(&run).max_steps(9).build()?;
        let mut fit = old.start(noisy::task(), noisy::data())?;
        fit.step()?;
        remove(&run);
        continuing(&run).max_steps(2).build()?.fit(noisy::task(), noisy::data())?;
        let before = crate::checkpoints::files(&run);
        assert_fails(fit.step().and_then(|_| fit.finish()), &[run.to_str().unwrap(), "removed or moved"]);
        drop(old);
        assert!(crate::checkpoints::files(&run) == before);
    }
    Ok(())
}

#[test]
fn a_reader_of_a_live_run_always_gets_one_whole_checkpoint() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let run = |steps| {
        continuing(dir.path())
            .max_steps(steps)
            .checkpoint_every_n_steps(1)
            .build()?
            .fit(steady(), numbers(999))
            .map(drop)
    };
    run(1)?;
    thread::scope(|scope| {
        let (writer, mut seen) = (scope.spawn(|| run(300)), Vec::new());
        while !writer.is_finished() {
            seen.push(last_step(dir.path()));
        }
        assert!(seen.is_sorted() && seen.first() < seen.last(), "{seen:?}");
        Ok(writer.join().unwrap()?)
    })
}

#[test]
fn checkpoints_may_be_a_link_to_scratch_space() -> Result<()> {
    let (root, scratch) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let [run, other] = ["run", "other"].map(|name| root.path().join(name));
    for dir in [&run, &other] {
        fs::create_dir(dir)?;
        symlink(scratch.path(), dir.join("checkpoints"))?;
    }
    let mut trainer = silent().run_dir(&run).max_steps(1).build()?;
    let mut fit = trainer.start(steady(), numbers(9))?;
    assert_refused(continuing(&other).build()?.fit(steady(), numbers(9)), &["live run"]);
    fit.step()?;
    fit.finish()?;
    for (resume, steps) in [("auto", 2), ("last", 3)] {
        silent().run_dir(&run).resume(resume).max_steps(steps).build()?.fit(steady(), numbers(9))?;
        assert_eq!(last_step(&run), steps);
    }
    Ok(())
}

#[test]
#[ignore = "needs `unshare` and the right to mount"]
fn a_read_only_run_can_be_tested_with_unshare() -> Result<()> {
    let Some((_, dir)) = part() else {
        let dir = tempfile::tempdir()?;
        continuing(dir.path()).max_epochs(1).build()?.fit(scoring(&[1.0, 2.0]), one_and_one())?;
        run_part_under(&["unshare", "--map-root-user", "--mount"], "test", dir.path()).assert_success();
        return Ok(());
    };
    assert!(Command::new("mount").args(["--bind", "-o", "ro"]).args([&dir, &dir]).status()?.success());
    let mut trainer = silent().run_dir(&dir).build()?;
    let (metrics, said) = diagnostics(|| trainer.test(scoring(&[1.0, 2.0]), "best", numbers(1)));
    assert_eq!(metrics?["test_loss"], 2.0);
    assert!(said.contains("read-only"), "{said}");
    Ok(())
}

#[test]
fn a_rejected_command_hides_no_run_and_takes_no_folder() -> Result<()> {
    let root = tempfile::tempdir()?;
    let builder = || silent().default_root_dir(root.path()).max_epochs(1);
    let good = builder().build()?.fit(scoring(&[1.0, 2.0]), one_and_one())?.run_dir;
    let mistaken = || builder().stop_after(Span::counted(9, "tokens"));
    assert_refused(mistaken().build()?.fit(steady(), numbers(1)), &["tokens"]);
    assert_eq!(builder().build()?.test(scoring(&[1.0, 2.0]), "best", numbers(1))?["test_loss"], 2.0);
    assert_eq!(builder().resume("auto").build()?.fit(scoring(&[]), one_and_one())?.run_dir, good);

    let own = root.path().join("own");
    assert!(mistaken().run_dir(&own).build()?.fit(steady(), numbers(1)).is_err());
    assert_eq!(builder().run_dir(&own).build()?.fit(steady(), numbers(1))?.progress.global_step(), 1);
    Ok(())
}

#[test]
fn test_scores_stay_in_the_summary_until_the_run_trains_on() -> Result<()> {
    let (dir, task) = (tempfile::tempdir()?, scoring(&[1.0, 2.0]));
    let test_loss_after = |epochs: u64| -> Result<_> {
        continuing(dir.path()).max_epochs(epochs).build()?.fit(task.clone(), one_and_one())?;
        Ok(summary(dir.path())["metrics"]["test_loss"].as_f64())
    };
    test_loss_after(1)?;
    silent().run_dir(dir.path()).build()?.test(task.clone(), "last", numbers(1))?;
    assert_eq!([test_loss_after(1)?, test_loss_after(2)?], [Some(2.0), None]);
    Ok(())
}

#[test]
fn an_empty_path_is_refused() {
    assert_refused(silent().run_dir("").build(), &["run_dir is empty"]);
    assert_refused(silent().resume("").build(), &["resume is empty"]);
}
