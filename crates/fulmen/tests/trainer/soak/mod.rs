//! Random runs on odd file systems meet kills, signals and a full disk, and must end as if they had not.
//! `cargo xtask soak` runs many.

mod attempt;
mod case;

use std::collections::BTreeMap;
use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use attempt::Attempt;
use case::{Case, Kind, Mishap};
use fulmen::StopReason;
use fulmen::checkpoint::Checkpoint;
use fulmen::prelude::*;

use crate::support::file_system::{build_library, wrapper};
use crate::support::noisy::saved_weights;
use crate::support::number_in;
use crate::support::process::{part, run_part_under};

const INTERRUPTED: &str = "stopped by a signal";
const STRUCK: &str = "struck by ";

#[test]
#[ignore = "needs unshare and user namespaces"]
fn with_unshare_broken_runs_end_as_unbroken_ones() -> Result<()> {
    let Some((part, folder)) = part() else { return soak() };
    let (role, seed) = part.split_once(' ').unwrap();
    let case = Case::new(seed.parse()?);
    if role == "watch" {
        return watch(&case, seed, &folder);
    }
    if let StopReason::Signal(_) = case.train(&run_dir(&folder, role), &Attempt::notes(&folder))? {
        eprintln!("{INTERRUPTED}");
    }
    Ok(())
}

fn soak() -> Result<()> {
    let (first, runs) = (number_in("FULMEN_SOAK_SEED", 0), number_in("FULMEN_SOAK_RUNS", 5));
    let (mut struck, mut failed) = (BTreeMap::<String, usize>::new(), Vec::new());
    for seed in first..first + runs {
        // Its own mounts let it have a disk that is small enough to fill.
        let unshare = ["env", "--default-signal=HUP", "unshare", "--map-root-user", "--mount"];
        let folder = tempfile::tempdir()?;
        let outcome = run_part_under(&unshare, &format!("watch {seed}"), folder.path());
        for kind in outcome.stderr.lines().filter_map(|line| line.strip_prefix(STRUCK)) {
            *struck.entry(kind.to_owned()).or_default() += 1;
        }
        if !outcome.status.success() {
            println!("{:?}\n{}", Case::new(seed), outcome.stderr);
            failed.push(seed);
        }
    }
    println!("{runs} runs, which met {struck:?}");
    assert!(failed.is_empty(), "the seeds {failed:?} failed");
    assert!(runs == 0 || !struck.is_empty(), "every run ended before its first mishap");
    Ok(())
}

fn run_dir(folder: &Path, role: &str) -> PathBuf {
    folder.join("disk").join(role)
}

fn watch(case: &Case, seed: &str, folder: &Path) -> Result<()> {
    let disk = folder.join("disk");
    fs::create_dir(&disk)?;
    assert!(
        Command::new("mount").args(["-t", "tmpfs", "-o", "size=2m", "tmpfs"]).arg(&disk).status()?.success()
    );
    let library = build_library(folder);
    let start = |role: &str, fatal_rename| {
        Attempt::start(&wrapper(&library, &case.limits, fatal_rename), &format!("{role} {seed}"), folder)
    };
    let (unbroken, broken) = (run_dir(folder, "unbroken"), run_dir(folder, "broken"));

    start("unbroken", None).finish().0.assert_success();
    for &mishap in &case.mishaps {
        match mishap.kind {
            Kind::KillBeforeRenames(first) => {
                (first..first + 5)
                    .for_each(|rename| die_before_rename(|| start("broken", Some(rename)), &broken));
            }
            _ => suffer(mishap, || start("broken", None), &broken, &disk)?,
        }
    }
    start("broken", None).finish().0.assert_success();

    let kept =
        |run: &Path| checkpoints(run).into_keys().filter(|name| name != "previous").collect::<Vec<_>>();
    assert_eq!(kept(&broken), kept(&unbroken));
    for name in kept(&unbroken) {
        let [ours, theirs] =
            [&broken, &unbroken].map(|run| saved_weights(&run.join("checkpoints").join(&name)));
        assert!(ours == theirs, "the weights in `{name}` differ from the unbroken run's");
    }
    for file in ["metrics.csv", "metrics.jsonl"] {
        let [ours, theirs] = [&broken, &unbroken].map(|run| fs::read(run.join(file)).ok());
        assert!(ours == theirs, "{file} differs from the unbroken run's");
    }
    Ok(())
}

fn die_before_rename(start: impl FnOnce() -> Attempt, run: &Path) {
    let from = checkpoints(run).into_values().max();
    let (outcome, saved) = (start().finish().0, checkpoints(run));
    assert!(
        saved.values().copied().max() >= from,
        "step {from:?} is lost from {saved:?}:\n{}",
        outcome.stderr
    );
    if !outcome.status.success() {
        eprintln!("{STRUCK}KillBeforeRename");
    }
}

fn suffer(mishap: Mishap, start: impl FnOnce() -> Attempt, run: &Path, disk: &Path) -> Result<()> {
    let from = checkpoints(run).into_values().max().unwrap_or(0);
    let attempt = start();
    if !attempt.await_moment(mishap, from) {
        attempt.finish().0.assert_success();
        return Ok(());
    }
    // There may be none yet.
    let seen = Checkpoint::open(run.join("checkpoints/last")).map_or(0, |last| last.progress().global_step());
    let ballast = disk.join("ballast");
    let (outcome, last_step) = if mishap.kind == Kind::FullDisk {
        let mut file = fs::File::create(&ballast)?;
        let full = std::iter::repeat_with(|| file.write_all(&[0; 4096])).find_map(Result::err).unwrap();
        assert_eq!(full.kind(), ErrorKind::StorageFull);
        let ended = attempt.finish();
        fs::remove_file(ballast)?;
        ended
    } else {
        attempt.signal(mishap);
        attempt.finish()
    };

    let (saved, log) = (checkpoints(run), &outcome.stderr);
    assert!(
        saved.get("last").copied().unwrap_or(0) >= seen,
        "`last` was at {seen}, and now {saved:?}:\n{log}"
    );
    assert!(saved.values().copied().max().unwrap_or(0) >= from, "step {from} is lost from {saved:?}:\n{log}");
    let has_struck = !outcome.status.success() || log.contains(INTERRUPTED);
    match mishap.kind {
        Kind::Signal(_) if has_struck => {
            // A step whose validation was cut short is saved, and has not ended.
            let is_unfinished =
                fs::read_to_string(run.join("checkpoints/last/state.json"))?.contains("\"unfinished\"");
            assert_eq!(
                saved.get("last").copied(),
                last_step.map(|step| step + u64::from(is_unfinished)),
                "{log}"
            );
        }
        Kind::FullDisk if has_struck => assert!(log.contains("No space left on device"), "{log}"),
        _ => {}
    }
    if has_struck {
        eprintln!("{STRUCK}{:?}", mishap.kind);
    }
    Ok(())
}

/// The step of each checkpoint, all of which must be whole.
fn checkpoints(run: &Path) -> BTreeMap<String, u64> {
    let entries = fs::read_dir(run.join("checkpoints")).into_iter().flatten().map(Result::unwrap);
    let named = entries.map(|entry| (entry.file_name().into_string().unwrap(), entry.path()));
    let step = |path| Checkpoint::open(path).unwrap().progress().global_step();
    let mut steps: BTreeMap<_, _> =
        named.filter(|(name, _)| !name.starts_with('.')).map(|(name, path)| (name, step(path))).collect();
    // Where names cannot be swapped, a kill between two renames leaves `last` for the next attempt to publish.
    if let Ok(staged) = Checkpoint::open(run.join("checkpoints/.staging")) {
        steps.entry("last".to_owned()).or_insert(staged.progress().global_step());
    }
    steps
}
