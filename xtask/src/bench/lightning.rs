//! `cargo xtask bench --vs-lightning`.

use std::num::NonZero;
use std::{fs, thread};

use anyhow::{Context, Result};
use serde::Serialize;

use super::Arguments;
use super::harness::{Harness, Ratio, Timing, Workload};
use crate::shell::Shell;

const PEER: &str = "lightning_peer.py";

#[derive(Serialize)]
struct Row {
    workload: &'static str,
    variant: &'static str,
    ms_per_step: f64,
    peer_ms_per_step: f64,
    hand_loop_ms_per_step: f64,
}

/// Times one run, given the flags of a layout.
type Timer<'a> = Box<dyn Fn(&[&str]) -> Result<Timing> + 'a>;

/// One way to run a workload, in the faster of its layouts.
struct Side<'a> {
    name: &'static str,
    time: Timer<'a>,
    layout: &'a [&'a str],
    rounds: Vec<Timing>,
}

impl<'a> Side<'a> {
    fn new(name: &'static str, time: impl Fn(&[&str]) -> Result<Timing> + 'a) -> Self {
        Self { name, time: Box::new(time), layout: &[], rounds: Vec::new() }
    }

    /// Takes the `other` layout if a trial finds it faster. The trials do not count as rounds.
    fn or(self, other: Option<&'a [&'a str]>) -> Result<Self> {
        let Some(other) = other else { return Ok(self) };
        let is_faster = (self.time)(other)?.ms_per_step < (self.time)(self.layout)?.ms_per_step;
        Ok(Self { layout: if is_faster { other } else { self.layout }, ..self })
    }
}

pub(super) fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    let write = |rows: &[Row]| {
        let Some(path) = &arguments.json else { return Ok(()) };
        fs::write(path, serde_json::to_string_pretty(rows)? + "\n")
            .with_context(|| format!("cannot write {}", path.display()))
    };
    // A path that cannot be written should not cost the whole comparison.
    write(&[])?;
    let harness = Harness::new(shell, arguments, &["--example=transformer"])?;
    let mut rows = Vec::new();
    for &workload in &harness.workloads {
        rows.extend(compare(&harness, workload, arguments.rounds)?);
        write(&rows)?;
    }
    Ok(())
}

fn compare(harness: &Harness, workload: Workload, rounds: u8) -> Result<[Row; 2]> {
    println!("\n== {}", workload.name);
    let devices = format!("--devices={}", thread::available_parallelism().map_or(1, NonZero::get));
    let (replicas, ranks) = (["--strategy=dp", &devices], ["--ranks=2"]);
    let is_divisible = workload.name != "overhead";
    // Fewer steps for the hand-written loop and burn-train, which are the slowest. Their losses are not compared.
    let brief = if is_divisible { Workload { steps: workload.steps / 3, ..workload } } else { workload };
    let ours = |workload, flags: &'static [&str]| {
        move |layout: &[&str]| harness.ours(workload, &[flags, layout].concat())
    };
    let mut sides = [
        Side::new("Fulmen, tuned", ours(workload, &["--layers=tuned"]))
            .or(is_divisible.then_some(&replicas))?,
        Side::new("Lightning", |layout| harness.peer(PEER, workload, layout))
            .or(is_divisible.then_some(&ranks))?,
        Side::new("Fulmen, stock", ours(workload, &["--layers=stock"]))
            .or(is_divisible.then_some(&replicas))?,
        Side::new("hand-written loop", ours(brief, &["--layers=stock", "--driver=hand-loop"])),
        Side::new("burn-train", ours(brief, &["--layers=stock", "--driver=burn-train"])),
    ];
    for _ in 0..rounds {
        for side in &mut sides {
            side.rounds.push((side.time)(side.layout)?);
        }
    }

    let [tuned, lightning, stock, by_hand, _] = &sides;
    println!(
        "| | Layout | ms a step | Lightning's time over it | The loop's over it | First step, s | MiB a process | Last loss |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for Side { name, layout, rounds, .. } in &sides {
        let Timing { ms_per_step, first_step_s, peak_rss_mib, last_loss } = Timing::median(rounds);
        let [peer, hand] = [lightning, by_hand].map(|other| Ratio::of(&other.rounds, rounds));
        let layout = layout.join(" ");
        println!(
            "| {name} | {layout} | {ms_per_step:.3} | {peer} | {hand} | {first_step_s:.2} | {peak_rss_mib} | {last_loss:.3} |"
        );
    }
    let ms = |side: &Side| Timing::median(&side.rounds).ms_per_step;
    Ok([("tuned", tuned), ("stock", stock)].map(|(variant, side)| Row {
        workload: workload.name,
        variant,
        ms_per_step: ms(side),
        peer_ms_per_step: ms(lightning),
        hand_loop_ms_per_step: ms(by_hand),
    }))
}
