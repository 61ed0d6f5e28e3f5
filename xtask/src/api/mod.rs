//! The public API against its record in `api/`. A line that goes is a breaking change.

mod listing;

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use cargo_metadata::Package;

use crate::ci::Ci;
use crate::gpu::WITH_LLVM;
use crate::metadata;
use crate::shell::{self, Shell};

/// The crates whose API one build shows.
#[derive(Clone, Copy)]
pub(crate) enum Crates<'a> {
    /// With these features, which must include `mlflow` and `models`.
    ButAccelerators(&'a str),
    Accelerators,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Check,
    RecordAdditions,
    RecordAnything,
}

/// `cargo xtask api`.
pub(crate) fn record(shell: &Shell, accepts_losses: bool) -> Result<()> {
    let mode = if accepts_losses { Mode::RecordAnything } else { Mode::RecordAdditions };
    run(shell, Crates::ButAccelerators(Ci::probe(shell).features()), mode)?;
    run(shell, Crates::Accelerators, mode)
}

pub(crate) fn run(shell: &Shell, crates: Crates, mode: Mode) -> Result<()> {
    // Each build is one that a lint check has made already.
    let (launcher, flags): (&[_], &[_]) = match &crates {
        Crates::ButAccelerators(features) => (&[], std::slice::from_ref(features)),
        Crates::Accelerators => (&[WITH_LLVM], &["--features=cuda,wgpu,tpu,ipu,burn-train", "--profile=gpu"]),
    };
    let words =
        [launcher, &["cargo", "doc", "--workspace", "--locked", "--no-deps", "--lib", "--examples"], flags];
    let mut document = shell.command(&words.concat());
    document.env("RUSTDOC", shell.root.join("scripts/rustdoc-json.sh"));
    shell::run(document.env("RUSTDOCFLAGS", "-Dwarnings -Zunstable-options --output-format=json"))?;

    let metadata = metadata::read(shell)?;
    let is_shown = |package: &&Package| {
        package.manifest_path.starts_with(shell.root.join("crates/accelerators"))
            == matches!(crates, Crates::Accelerators)
    };
    let mut faults = Vec::new();
    for package in metadata::published(&metadata).filter(is_shown) {
        let json = metadata.target_directory.join(format!("doc/{}.json", package.name.replace('-', "_")));
        let now = listing::of(package, json.as_ref()).with_context(|| format!("cannot read {json}"))?;
        let path = shell.root.join(format!("api/{}.txt", package.name));
        let recorded = fs::read_to_string(&path).unwrap_or_default();
        match compare(&recorded, &now, mode) {
            Err(fault) => faults.push(format!("{} {fault}", package.name)),
            Ok(()) if mode == Mode::Check => {}
            Ok(()) => fs::write(&path, in_recorded_order(&recorded, &now))
                .with_context(|| format!("cannot write {}", path.display()))?,
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

fn compare(recorded: &str, now: &str, mode: Mode) -> Result<(), String> {
    let only_in = |one: &str, other: &str| {
        let other: BTreeSet<_> = other.lines().collect();
        String::from_iter(one.lines().filter(|line| !other.contains(line)).map(|line| format!("\n  {line}")))
    };
    let (lost, added) = (only_in(recorded, now), only_in(now, recorded));
    if !lost.is_empty() && mode != Mode::RecordAnything {
        return Err(format!("has a breaking change; programs may rely on{lost}"));
    }
    if !added.is_empty() && mode == Mode::Check {
        return Err(format!("has new items; record them with `cargo xtask api`{added}"));
    }
    Ok(())
}

/// Moving a method to another file moves its line, which a diff of the record would show as a loss.
fn in_recorded_order(recorded: &str, now: &str) -> String {
    let (old, current): (BTreeSet<_>, BTreeSet<_>) = (recorded.lines().collect(), now.lines().collect());
    let mut kept = recorded.lines().filter(|line| current.contains(line));
    let lines = now.lines().map(|line| if old.contains(line) { kept.next().unwrap_or(line) } else { line });
    lines.flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_line_is_never_recorded_by_accident() {
        for mode in [Mode::Check, Mode::RecordAdditions] {
            assert!(compare("a\nb\n", "a\nc\n", mode).unwrap_err().ends_with("rely on\n  b"));
        }
        compare("a\nb\n", "a\nc\n", Mode::RecordAnything).unwrap();
    }

    #[test]
    fn recorded_lines_keep_their_order() {
        assert_eq!(in_recorded_order("a\nb\ngone\nc\n", "b\na\nnew\nc\n"), "a\nb\nnew\nc\n");
    }

    #[test]
    fn a_new_line_must_be_recorded() {
        assert!(compare("a\n", "a\nc\n", Mode::Check).unwrap_err().ends_with("`cargo xtask api`\n  c"));
        compare("a\n", "a\nc\n", Mode::RecordAdditions).unwrap();
        compare("a\n", "a\n", Mode::Check).unwrap();
    }
}
