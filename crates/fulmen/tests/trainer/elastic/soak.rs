//! Random runs on four hosts meet kills, freezes, cut links and joins. `cargo xtask soak --lost-ranks` runs many.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use fulmen::TrainerBuilder;
use fulmen::callbacks::{LambdaCallback, ModelCheckpoint, WeightAveraging};
use fulmen::prelude::*;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::ledger::{self, assert_same_run};
use crate::support::noisy::values;
use crate::support::process::{HOSTS, Outcome, Part, leave, part, pick_up, run_part_under, signal};
use crate::support::*;

const NODES: usize = 4;
const STEPS: u64 = 48;
const MET: &str = "met: ";

#[test]
#[ignore = "needs network namespaces"]
fn with_hosts_runs_that_lose_and_gain_ranks_end_as_unbroken_ones() -> Result<()> {
    let Some((part, folder)) = part() else { return soak() };
    let [role, seed, name] = part.split(' ').collect::<Vec<_>>()[..] else { unreachable!() };
    if role == "watch" { watch(seed.parse()?, &folder) } else { work(seed.parse()?, name, &folder) }
}

fn soak() -> Result<()> {
    let (first, runs) = (number_in("FULMEN_SOAK_SEED", 0), number_in("FULMEN_SOAK_RUNS", 5));
    let (mut met, mut failed) = (BTreeMap::<String, usize>::new(), Vec::new());
    for seed in first..first + runs {
        let outcome = run_part_under(&[HOSTS, "4"], &format!("watch {seed} -"), tempfile::tempdir()?.path());
        for event in outcome.stderr.lines().filter_map(|line| line.strip_prefix(MET)) {
            *met.entry(event.to_owned()).or_default() += 1;
        }
        if !outcome.status.success() {
            println!("seed {seed}:\n{}", outcome.stderr);
            failed.push(seed);
        }
    }
    println!("{runs} runs, which met {met:?}");
    assert!(failed.is_empty(), "the seeds {failed:?} failed");
    assert!(runs == 0 || !met.is_empty(), "every run ended before its first fault");
    Ok(())
}

/// Without `is_spread`, it is the same run on one device.
fn train(seed: u64, builder: TrainerBuilder, is_spread: bool) -> Result<Vec<f32>> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let [is_stream, has_workers, has_buckets, averages, clips] = [(); 5].map(|()| rng.random_bool(0.4));
    let mut builder = builder.seed(seed).accumulate_grad_batches(rng.random_range(1..=2));
    builder = builder.callback(ModelCheckpoint::min("val_loss"));
    builder = if averages { builder.callback(WeightAveraging::ema(0.8)) } else { builder };
    builder = if clips { builder.gradient_clip_val(0.3) } else { builder };
    if is_spread {
        let (strategy, devices) =
            *[("ddp", 1), ("ddp", 1), ("ddp2", 2), ("pipeline", 2)].choose(rng).unwrap();
        builder = builder.strategy(strategy).devices(devices).num_nodes(NODES).min_ranks(1);
        builder = if has_buckets && strategy != "pipeline" { builder.bucket_cap_mb(1e-6) } else { builder };
    }
    let (training, validation) = if is_stream {
        (shards(&[14, 3, 13, 9, 14, 6]), shards(&[9, 1, 8]))
    } else {
        (numbers(67).shuffle(), numbers(41))
    };
    let task = ledger::task(Duration::from_millis(is_spread.into()), |_| ());
    let data = (training.num_workers(2 * usize::from(has_workers)), validation);
    Ok(values(&builder.build()?.fit(task, data)?.model))
}

/// Rank 0 notes what the job is doing, and slows down while the file `slow` exists.
fn work(seed: u64, name: &str, folder: &Path) -> Result<()> {
    let log = fs::File::create(folder.join(format!("{name}.log")))?;
    tracing_subscriber::fmt().with_writer(log).with_ansi(false).init();
    let note = |doing: &'static str, pause| {
        let folder = folder.to_owned();
        move |ctx: &mut Context| {
            if ctx.is_global_zero() {
                fs::write(folder.join("doing"), doing)?;
                let is_slow = doing == "step" && folder.join("slow").exists();
                thread::sleep(Duration::from_millis(if is_slow { 60 } else { pause }));
            }
            anyhow::Ok(())
        }
    };
    let (validation, save) = (note("validation", 0), note("save", 10));
    let notes = LambdaCallback::new()
        .on_train_batch_start(note("step", 0))
        .on_evaluation_start(move |ctx, _| validation(ctx))
        .on_save_checkpoint(move |ctx| save(ctx).map(|()| None));
    leave(folder, name, &train(seed, ledger::builder(&folder.join("broken"), STEPS).callback(notes), true)?);
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Freeze,
    Cut,
}

struct Job {
    seed: u64,
    folder: PathBuf,
    /// Each node's process, with its name.
    nodes: Vec<Option<(String, Part)>>,
    started: usize,
}

impl Job {
    fn start_node(&mut self, node: usize) {
        self.started += 1;
        let (name, number) = (format!("process-{}", self.started), node.to_string());
        let variables =
            format!("NODE_RANK={node} MASTER_ADDR=node0 MASTER_PORT=29500 FULMEN_HEARTBEAT_TIMEOUT=1");
        let wrapper = Vec::from_iter(["on-host", &number, "env"].into_iter().chain(variables.split(' ')));
        let process = Part::start(
            &wrapper,
            &format!("work {} {name}", self.seed),
            &self.folder,
            Duration::from_secs(90),
        );
        self.nodes[node] = Some((name, process));
    }

    fn first(&self) -> &(String, Part) {
        self.nodes[0].as_ref().unwrap()
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.folder.join(file)).unwrap_or_default()
    }

    fn said(&self, words: &str) -> usize {
        self.read(&format!("{}.log", self.first().0)).matches(words).count()
    }

    /// Says whether it came true before the job ended.
    fn until(&self, mut is_true: impl FnMut(&Self) -> bool) -> bool {
        self.first().1.wait_until(|| is_true(self));
        self.first().1.is_running()
    }

    fn strike(&self, node: usize, fault: Fault, is_on: bool) {
        let pid = self.nodes[node].as_ref().unwrap().1.leader().as_raw_pid();
        match (fault, is_on) {
            (Fault::Kill, _) => signal(pid, libc::SIGKILL),
            (Fault::Freeze, _) => signal(pid, if is_on { libc::SIGSTOP } else { libc::SIGCONT }),
            (Fault::Cut, _) => {
                let words = ["link", "set", &format!("node{node}"), if is_on { "down" } else { "up" }];
                assert!(Command::new("ip").args(words).status().unwrap().success());
            }
        }
    }

    fn end_node(&mut self, node: usize) -> Option<(String, Outcome)> {
        self.nodes[node].take().map(|(name, process)| (name, process.finish()))
    }

    /// Strikes one worker at the moment, and often a second while the others regroup.
    fn lose_workers(&mut self, rng: &mut ChaCha8Rng) {
        let (moment, delay) =
            (*["step", "validation", "save"].choose(rng).unwrap(), rng.random_range(0..5000));
        let live = Vec::from_iter((1..NODES).filter(|&node| self.nodes[node].is_some()));
        let count = rng.random_range(1..=2);
        let victims = Vec::from_iter(live.sample(rng, count).copied());
        let faults = Vec::from_iter(
            victims.iter().map(|_| *[Fault::Kill, Fault::Freeze, Fault::Cut].choose(rng).unwrap()),
        );
        if victims.is_empty() || !self.until(|job| job.read("doing") == moment) {
            return;
        }
        thread::sleep(Duration::from_micros(delay));
        let (before, doing) = (self.said("is lost"), self.read("doing"));
        self.strike(victims[0], faults[0], true);
        let mut has_struck = self.until(|job| job.said("is lost") > before);
        if has_struck {
            eprintln!("{MET}{:?}\n{MET}in a {}", faults[0], if doing.is_empty() { moment } else { &doing });
        }
        if let Some(&second) = victims.get(1) {
            thread::sleep(Duration::from_micros(rng.random_range(0..25_000)));
            self.strike(second, faults[1], true);
            has_struck = self.until(|job| job.said("is lost") > before + 1);
            eprint!(
                "{}",
                if has_struck {
                    format!("{MET}{:?}\n{MET}in a regrouping\n", faults[1])
                } else {
                    String::new()
                }
            );
        }
        for (&node, fault) in victims.iter().zip(faults) {
            self.strike(node, fault, false);
            let (_, outcome) = self.end_node(node).unwrap();
            assert!(!has_struck || !outcome.status.success(), "a rank that was given up went on");
        }
    }

    /// Some are killed while they join.
    fn replace_workers(&mut self, rng: &mut ChaCha8Rng) -> Result<()> {
        fs::write(self.folder.join("slow"), "")?;
        for node in
            Vec::from_iter((1..NODES).filter(|&node| self.nodes[node].is_none() && rng.random_bool(0.7)))
        {
            let before = self.said("have joined");
            self.start_node(node);
            if !self.until(|job| job.said("have joined") > before) {
                break;
            }
            eprintln!("{MET}Join");
            if rng.random_bool(0.2) {
                thread::sleep(Duration::from_micros(rng.random_range(0..10_000)));
                let lost = self.said("is lost");
                self.strike(node, Fault::Kill, true);
                self.end_node(node);
                self.until(|job| job.said("is lost") > lost);
                eprintln!("{MET}Kill\n{MET}in a join");
            }
        }
        Ok(fs::remove_file(self.folder.join("slow"))?)
    }

    fn restart_after_rank_0(&mut self, fault: Fault) {
        self.strike(0, fault, true);
        for (_, outcome) in (1..NODES).filter_map(|node| self.end_node(node)) {
            assert!(outcome.status.success() || outcome.stderr.contains("rank 0"), "{}", outcome.stderr);
        }
        self.strike(0, Fault::Kill, true);
        self.strike(0, fault, false);
        self.end_node(0);
        eprintln!("{MET}the loss of rank 0");
        (0..NODES).for_each(|node| self.start_node(node));
    }
}

fn watch(seed: u64, folder: &Path) -> Result<()> {
    let rng = &mut ChaCha8Rng::seed_from_u64(!seed);
    let mut job =
        Job { seed, folder: folder.to_owned(), nodes: (0..NODES).map(|_| None).collect(), started: 0 };
    (0..NODES).for_each(|node| job.start_node(node));
    for _ in 0..rng.random_range(1..=3) {
        job.lose_workers(rng);
        job.replace_workers(rng)?;
    }
    if rng.random_bool(0.15) && job.first().1.is_running() {
        job.restart_after_rank_0(*[Fault::Kill, Fault::Freeze, Fault::Cut].choose(rng).unwrap());
    }

    let (first, outcome) = job.end_node(0).unwrap();
    eprintln!("{}", job.read(&format!("{first}.log")));
    outcome.assert_success();
    for node in 1..NODES {
        // One that was started too late still looks for the job.
        if let Some((name, process)) = &job.nodes[node] {
            process.wait_until({
                let mut looks = 0..1500;
                move || looks.next().is_none()
            });
            if folder.join(name).exists() {
                assert_eq!(pick_up::<Vec<f32>>(folder, name), pick_up::<Vec<f32>>(folder, &first));
            }
            job.strike(node, Fault::Kill, true);
            let (_, outcome) = job.end_node(node).unwrap();
            assert!(
                !outcome.stderr.contains("panicked") && !outcome.stderr.contains("terminate"),
                "{}",
                outcome.stderr
            );
        }
    }
    train(seed, ledger::builder(&folder.join("unbroken"), STEPS), false)?;
    assert_same_run(&folder.join("broken"), &folder.join("unbroken"));
    Ok(())
}
