//! The `transformer` example's `fairscale` model through a pipeline, held to the figures in
//! `benches/transformer.json`.

use std::fs;

use anyhow::{Context, Result};

use super::corpus;
use super::harness::{BUILD, Timing};
use super::thresholds::Figures;
use crate::shell::Shell;
use crate::{programs, report};

const STORED: &str = "benches/transformer.json";
const WORDS_IN_BATCH: f64 = 20.0 * 35.0;

#[rustfmt::skip]
const PIPELINE: &[&str] = &[
    "--model=fairscale", "--strategy=pipeline", "--devices=2", "--pipeline-balance=3,1", "--max-steps=60",
    "--val-check-interval=60 steps", "--limit-val-batches=10", "--num-sanity-val-steps=0",
    "--enable-checkpointing=false", "--enable-logging=false", "--enable-progress-bar=false",
];
const REFERENCE: &[&str] = &["fairscale", "--driver=hand-loop", "--layers=stock", "--steps=20"];

pub(super) fn run(shell: &Shell, count: u8) -> Result<()> {
    let stored = fs::read(shell.root.join(STORED)).map_err(anyhow::Error::from);
    let stored: Figures = stored.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).context(STORED)?;
    let words = [BUILD, &["--example=transformer"]].concat();
    let [example, reference] = programs::build(shell, &words, ["transformer", "workload"])?;
    let text = corpus::write_beside(&reference)?;
    let [example, reference, text] = [&example, &reference, &text].map(|path| path.to_string_lossy());
    // The stored speed is a ratio, which holds only for the same number of cores.
    let cores = two_cores()?;
    let example = [&["taskset", "--cpu-list", &cores, &example, "--data", &text], PIPELINE].concat();
    let reference = [&["taskset", "--cpu-list", &cores, &reference, "--data", &text], REFERENCE].concat();

    println!("\n== transformer");
    let mut rounds = Vec::new();
    for round in 1..=count {
        let ours = shell.read(&example)?;
        let speed = printed(&ours, "words_per_second")?;
        let reference_speed = (WORDS_IN_BATCH * 1e3 / Timing::of(shell, &reference)?.ms_per_step).round();
        println!("  round {round}: {speed} words a second, and {reference_speed} in the hand-written loop");
        rounds.push(Figures {
            val_loss: printed(&ours, "val_loss")?,
            speed_over_reference: speed / reference_speed,
            peak_memory_mib: printed(&ours, "peak_memory_mib/device_0")?,
        });
    }
    let measured = Figures::median(&rounds);
    println!("  medians: {}", serde_json::to_string(&measured)?);
    measured.check_against(&stored).with_context(|| format!("against {STORED}"))
}

fn printed(stdout: &str, name: &str) -> Result<f64> {
    let value = stdout.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    value.with_context(|| format!("no {name} was printed in:\n{stdout}"))
}

/// The first two that this process may use, as `taskset` takes them.
fn two_cores() -> Result<String> {
    let allowed =
        report::field("/proc/self/status", "Cpus_allowed_list").context("the benchmark needs Linux")?;
    let cores = allowed.split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    });
    match cores.flatten().take(2).collect::<Vec<_>>()[..] {
        [first, second] => Ok(format!("{first},{second}")),
        _ => anyhow::bail!("the benchmark needs two cores, and may use only {allowed}"),
    }
}
