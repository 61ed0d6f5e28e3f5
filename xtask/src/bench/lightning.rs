//! `cargo xtask bench --vs-lightning`.

use std::num::NonZero;
use std::{fs, thread};

use anyhow::{Context, Result};
use serde::Serialize;

use super::Arguments;
use super::harness::{Harness, Ratio, Timing, Workload};
use crate::shell::Shell;

const PEER: &str = "lightning_peer.py";
const PRETRAINED_PEER: &str = "pretrained_peer.py";
const BF16: &str = "--precision=bf16-mixed";
const TWO_RANKS: &[&str] = &["--ranks=2"];

#[derive(Serialize)]
struct Row {
    workload: &'static str,
    variant: &'static str,
    ms_per_step: f64,
    peer_ms_per_step: f64,
    peer_precision: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    hand_loop_ms_per_step: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    share_of_peak: Option<f64>,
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

    /// Takes the `other` layout if it wins two of three trials, since noise often decides one. The trials do not
    /// count as repetitions.
    fn or(self, other: Option<&'a [&'a str]>) -> Result<Self> {
        let Some(other) = other else { return Ok(self) };
        let (layouts, mut wins) = ([self.layout, other], [0, 0]);
        loop {
            let [own, others] = layouts.map(&self.time);
            let winner = usize::from(others?.ms_per_step < own?.ms_per_step);
            wins[winner] += 1;
            if wins[winner] == 2 {
                return Ok(Self { layout: layouts[winner], ..self });
            }
        }
    }

    fn median(&self) -> Timing {
        Timing::median(&self.rounds)
    }
}

fn alternate(sides: &mut [Side], repetitions: u8) -> Result<()> {
    for _ in 0..repetitions {
        for side in &mut *sides {
            side.rounds.push((side.time)(side.layout)?);
        }
    }
    Ok(())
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
    let devices = format!("--devices={}", thread::available_parallelism().map_or(1, NonZero::get));
    for &workload in &harness.workloads {
        println!("\n== {}", workload.name);
        let compare = if workload.is_pretrained { compare_pretrained } else { compare_small };
        rows.extend(compare(&harness, workload, &["--strategy=dp", &devices], arguments.rounds)?);
        write(&rows)?;
    }
    Ok(())
}

fn compare_small(
    harness: &Harness,
    workload: Workload,
    replicas: &[&str],
    repetitions: u8,
) -> Result<[Row; 2]> {
    let is_divisible = workload.name != "overhead";
    // Fewer steps for the hand-written loop and burn-train, which are the slowest. Their losses are not compared.
    let brief = if is_divisible { Workload { steps: workload.steps / 3, ..workload } } else { workload };
    let ours = |workload, flags: &'static [&str]| {
        move |layout: &[&str]| harness.ours(workload, &[flags, layout].concat())
    };
    let mut sides = [
        Side::new("Fulmen, tuned", ours(workload, &["--layers=tuned"]))
            .or(is_divisible.then_some(replicas))?,
        Side::new("Lightning", |layout| harness.peer(PEER, workload, layout))
            .or(is_divisible.then_some(TWO_RANKS))?,
        Side::new("Fulmen, stock", ours(workload, &["--layers=stock"]))
            .or(is_divisible.then_some(replicas))?,
        Side::new("hand-written loop", ours(brief, &["--layers=stock", "--driver=hand-loop"])),
        Side::new("burn-train", ours(brief, &["--layers=stock", "--driver=burn-train"])),
    ];
    alternate(&mut sides, repetitions)?;

    let [tuned, lightning, stock, by_hand, _] = &sides;
    println!(
        "| | Layout | ms a step | Lightning's time over it | The loop's over it | First step, s | MiB a process | Last loss |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for Side { name, layout, rounds, .. } in &sides {
        let Timing { ms_per_step, first_step_s, peak_rss_mib, last_loss, .. } = Timing::median(rounds);
        let [peer, hand] = [lightning, by_hand].map(|other| Ratio::of(&other.rounds, rounds));
        let layout = layout.join(" ");
        println!(
            "| {name} | {layout} | {ms_per_step:.3} | {peer} | {hand} | {first_step_s:.2} | {peak_rss_mib} | {last_loss:.3} |"
        );
    }
    let ms = |side: &Side| side.median().ms_per_step;
    Ok([("tuned", tuned), ("stock", stock)].map(|(variant, side)| Row {
        workload: workload.name,
        variant,
        ms_per_step: ms(side),
        peer_ms_per_step: ms(lightning),
        peer_precision: "32-true",
        hand_loop_ms_per_step: Some(ms(by_hand)),
        share_of_peak: None,
    }))
}

fn compare_pretrained(
    harness: &Harness,
    workload: Workload,
    replicas: &[&str],
    repetitions: u8,
) -> Result<[Row; 2]> {
    let ours = |name, flags: &'static [&str]| {
        Side::new(name, move |layout| harness.ours(workload, &[flags, layout].concat()))
    };
    let theirs = |name, flags: &'static [&str]| {
        let time = move |layout: &[&str]| harness.peer(PRETRAINED_PEER, workload, &[flags, layout].concat());
        Side::new(name, time).or(Some(TWO_RANKS))
    };
    let mut sides = vec![ours("Fulmen, f32", &[]).or(Some(replicas))?, theirs("Lightning, f32", &[])?];
    let in_bf16 = ours("Fulmen, bf16", &[BF16]);
    if has_bf16_instructions() {
        sides.extend([in_bf16.or(Some(replicas))?, theirs("Lightning, bf16", &[BF16])?]);
    } else {
        // Only the cost over f32 is of interest here, so the layout is f32's.
        sides.push(Side { layout: sides[0].layout, ..in_bf16 });
        println!(
            "Lightning in bf16: skipped, since this processor has no avx512_bf16. Its f32 stands in for it."
        );
    }
    let peak = harness.peak()?;
    alternate(&mut sides, repetitions)?;

    let (in_f32, lightning, gflop) = (&sides[0], &sides[1], sides[1].median().gflop_per_step);
    let peers = [lightning, sides.get(3).unwrap_or(lightning)];
    let share =
        |side: usize| gflop / sides[side].median().ms_per_step * 1e3 / [peak.f32, peak.bf16][side / 2];
    println!(
        "A step has {gflop} GFLOP. The peak is {:.0} GFLOP/s in f32, and {:.0} in bf16.",
        peak.f32, peak.bf16
    );
    println!(
        "| | Layout | ms a step | Lightning's time over it | Its time over Fulmen's in f32 | Share of the peak \
         | First step, s | MiB a process | Last loss |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for (index, side @ Side { name, layout, rounds, .. }) in sides.iter().enumerate() {
        let Timing { ms_per_step, first_step_s, peak_rss_mib, last_loss, .. } = side.median();
        let (peer, own) = (Ratio::of(&peers[index / 2].rounds, rounds), Ratio::of(rounds, &in_f32.rounds));
        let (layout, percent) = (layout.join(" "), 100.0 * share(index));
        println!(
            "| {name} | {layout} | {ms_per_step:.0} | {peer} | {own} | {percent:.0}% | {first_step_s:.1} | {peak_rss_mib} \
             | {last_loss:.3} |"
        );
    }
    Ok([("tuned", 0), ("bf16", 2)].map(|(variant, side)| Row {
        workload: workload.name,
        variant,
        ms_per_step: sides[side].median().ms_per_step,
        peer_ms_per_step: peers[side / 2].median().ms_per_step,
        peer_precision: if side + 1 < sides.len() && variant == "bf16" { "bf16-mixed" } else { "32-true" },
        hand_loop_ms_per_step: None,
        share_of_peak: Some(share(side)),
    }))
}

/// Without them, a step of PyTorch in bf16 takes dozens of times as long as one in f32.
fn has_bf16_instructions() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn one_slow_run_does_not_decide_the_layout() -> Result<()> {
        let chosen = |times: &[f64]| -> Result<bool> {
            let times = RefCell::new(times.iter());
            let time = |_: &[&str]| {
                Ok(Timing { ms_per_step: *times.borrow_mut().next().unwrap(), ..Timing::default() })
            };
            Ok(Side::new("", time).or(Some(TWO_RANKS))?.layout == TWO_RANKS)
        };
        assert!(!chosen(&[9.0, 2.0, 1.0, 2.0, 1.0, 2.0])?);
        assert!(chosen(&[2.0, 9.0, 2.0, 1.0, 2.0, 1.0])?);
        assert!(chosen(&[2.0, 1.0, 2.0, 1.0])?);
        Ok(())
    }
}
