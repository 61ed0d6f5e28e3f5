//! Random runs meet kills, signals and a full disk, and must end as if they had not. `cargo xtask soak` runs many.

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
        let (wrapper, folder) = (["unshare", "--map-root-user", "--mount"], tempfile::tempdir()?);
        let outcome = run_part_under(&wrapper, &format!("watch {seed}"), folder.path());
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
    let start = |role: &str| Attempt::start(&format!("{role} {seed}"), folder);
    let (unbroken, broken) = (run_dir(folder, "unbroken"), run_dir(folder, "broken"));

    start("unbroken").finish().0.assert_success();
    for &mishap in &case.mishaps {
        suffer(mishap, || start("broken"), &broken, &disk)?;
    }
    start("broken").finish().0.assert_success();

    let kept =
        |run: &Path| checkpoints(run).into_keys().filter(|name| name != "previous").collect::<Vec<_>>();
    assert_eq!(kept(&broken), kept(&unbroken));
    let weights = kept(&unbroken).into_iter().map(|name| format!("checkpoints/{name}/model.safetensors"));
    for file in weights.chain(["metrics.csv", "metrics.jsonl"].map(String::from)) {
        let [ours, theirs] = [&broken, &unbroken].map(|run| fs::read(run.join(&file)).ok());
        assert!(ours == theirs, "{file} differs from the unbroken run's");
    }
    Ok(())
}

fn suffer(mishap: Mishap, start: impl FnOnce() -> Attempt, run: &Path, disk: &Path) -> Result<()> {
    let from = checkpoints(run).into_values().max().unwrap_or(0);
    let attempt = start();
    if !attempt.await_moment(mishap, from) {
        attempt.finish().0.assert_success();
        return Ok(());
    }
    // It may be replaced while it is read.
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
        Kind::Signal(_) if has_struck => assert_eq!(saved.get("last").copied(), last_step, "{log}"),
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
    named.filter(|(name, _)| !name.starts_with('.')).map(|(name, path)| (name, step(path))).collect()
}
