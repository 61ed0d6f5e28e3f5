//! `cargo xtask bench`: the `transformer` example's `fairscale` model through a pipeline, held to the figures
//! in `benches/transformer.json`.

mod corpus;
mod verdict;

use std::fs;

use anyhow::{Context, Result};
use verdict::Figures;

use crate::shell::Shell;
use crate::{programs, report};

const STORED: &str = "benches/transformer.json";
const ROUNDS: usize = 5;
const STEPS: &str = "--max-steps=60";

#[rustfmt::skip]
const BUILD: &[&str] = &[
    "cargo", "build", "--release", "--locked", "--package=fulmen", "--package=fulmen-benches",
    "--example=transformer", "--bin=transformer-loop",
];
#[rustfmt::skip]
const PIPELINE: &[&str] = &[
    "--model=fairscale", "--strategy=pipeline", "--devices=2", "--pipeline-balance=3,1", STEPS,
    "--val-check-interval=60 steps", "--limit-val-batches=10", "--num-sanity-val-steps=0",
    "--enable-checkpointing=false", "--enable-logging=false", "--enable-progress-bar=false",
];

pub(crate) fn run(shell: &Shell) -> Result<()> {
    report::environment(shell);
    let stored = fs::read(shell.root.join(STORED)).map_err(anyhow::Error::from);
    let stored: Figures = stored.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).context(STORED)?;
    let [example, reference] = programs::build(shell, BUILD, ["transformer", "transformer-loop"])?;
    let text = example.with_file_name("transformer-bench.txt");
    fs::write(&text, corpus::text()).with_context(|| format!("cannot write {}", text.display()))?;

    // The stored speed is a ratio, which holds only for the same number of cores.
    let cores = two_cores()?;
    let on_two_cores = |program: &std::path::Path, arguments: &[&str]| {
        shell.read(&[&["taskset", "--cpu-list", &cores, &program.to_string_lossy()], arguments].concat())
    };
    println!("\n== transformer");
    let mut rounds = Vec::new();
    for round in 1..=ROUNDS {
        let ours = on_two_cores(&example, &[PIPELINE, &["--data", &text.to_string_lossy()]].concat())?;
        let theirs = on_two_cores(&reference, &["--steps=30", &format!("--vocabulary={}", corpus::WORDS)])?;
        let [speed, reference_speed] =
            [printed(&ours, "words_per_second")?, printed(&theirs, "words_per_second")?];
        println!("  round {round}: {speed} words a second, and {reference_speed} in the hand-written loop");
        rounds.push(Figures {
            val_loss: printed(&ours, "val_loss")?,
            speed_over_reference: speed / reference_speed,
            peak_memory_mib: printed(&ours, "peak_memory_mib/device_0")?,
        });
    }
    let measured = Figures::median(&rounds);
    println!("  medians: {}", serde_json::to_string(&measured)?);
    measured.judge(&stored).with_context(|| format!("against {STORED}"))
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
