//! A job of several processes ends with the true cause, and a spawned rank never trains in place of joining.

use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use burn::nn::{Linear, LinearConfig};
use fulmen::callbacks::LearningRateFinder;
use fulmen::prelude::*;
use fulmen::strategies::Parallel;
use fulmen::{Error, TrainerBuilder};
use fulmen_collectives::Cluster;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::process::Scratch;

/// Only there to turn a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

/// Standard input is a pipe that holds `input`.
pub(crate) fn start(command: &mut Command, input: &str) -> Child {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child
}

/// The exit code and the standard error of all ranks, once none is left.
pub(crate) fn finish(mut child: Child) -> (Option<i32>, String) {
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() {
        if start.elapsed() > PATIENCE {
            child.kill().unwrap();
        }
        thread::sleep(Duration::from_millis(2));
    }
    let output = child.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[track_caller]
pub(crate) fn assert_one_error((code, said): &(Option<i32>, String), parts: &[&str]) {
    let errors: Vec<_> = said.lines().filter(|line| line.starts_with("error: ")).collect();
    assert!(matches!(code, Some(1 | 2)) && errors.len() == 1, "{code:?}:\n{said}");
    assert!(parts.iter().all(|part| errors[0].contains(part)), "expected {parts:?} in:\n{said}");
}

fn run_folders(scratch: &Scratch) -> usize {
    fs::read_dir(scratch.path("runs")).map_or(0, Iterator::count)
}

pub(crate) fn table(rows: usize) -> String {
    (0..rows).map(|row| format!("{row}.5,{}.25,{}\n", row % 7, row % 3)).collect()
}

#[test]
fn the_error_of_ranks_that_cannot_read_the_data_is_printed_once() {
    for devices in [2, 3] {
        let scratch = Scratch::new();
        let mut command = scratch.command(&format!("classify --data /dev/stdin --devices {devices}"));
        let outcome = finish(start(&mut command, &table(60)));
        assert_one_error(&outcome, &["before joining", "/dev/stdin", "empty"]);
        assert_eq!(outcome.1.matches("save it to a file").count(), 1, "{}", outcome.1);
    }
}

#[test]
fn a_rank_that_misses_a_piped_configuration_never_trains_alone() {
    for (flags, config, words) in [
        ("", "devices = 2", "one process"),
        ("--strategy ddp", "devices = 2", "one process"),
        ("--strategy pipeline --devices 2", "pipeline_devices = 1", "one process"),
        ("--strategy ddp2 --devices 2", "num_nodes = 2", "one process"),
        ("--devices 2", "num_nodes = 2", "asks for a world size of 2"),
    ] {
        let scratch = Scratch::new();
        let mut command = scratch.command(&format!("classify --max-steps 2 --config /dev/stdin {flags}"));
        assert_one_error(&finish(start(&mut command, config)), &["before joining", words]);
        assert_eq!(run_folders(&scratch), 0, "{flags}");
    }
}

#[test]
fn a_configuration_from_process_substitution_is_named() {
    let scratch = Scratch::new();
    let script = r#""$0" --config <(printf 'max_epochs = 1\ndevices = 2\n')"#;
    let mut command = Command::new("bash");
    command.args(["-c", script]).arg(scratch.command("classify").get_program());
    let outcome = finish(start(command.current_dir(scratch.path("")), ""));
    assert_one_error(&outcome, &["rank 1 failed", "/dev/fd/", "save it to a file"]);
    assert_eq!(run_folders(&scratch), 0);
}

#[test]
fn a_named_pipe_does_not_keep_a_spawned_rank_waiting() {
    let scratch = Scratch::new();
    let pipe = scratch.path("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let job = start(&mut scratch.command("classify --config pipe"), "");
    fs::write(pipe, "devices = 2").unwrap();
    assert_one_error(&finish(job), &["rank 1 failed", "save it to a file"]);
}

#[test]
fn ranks_that_diverge_say_so_once() {
    for strategy in ["ddp", "ddp_spawn"] {
        let scratch = Scratch::new();
        let line = format!("classify --devices 2 --strategy {strategy} --max-steps 20 --lr 1e30");
        let outcome = finish(start(&mut scratch.command(&line), ""));
        assert_one_error(&outcome, &["diverged"]);
        assert_eq!(outcome.0, Some(1));
    }
}

pub(crate) fn wait_until(mut is_ready: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_ready() {
        assert!(start.elapsed() < PATIENCE, "the job hangs");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Starts `rank` of two with torchrun's variables, and nothing that ends one when the other fails.
fn launched(scratch: &Scratch, rank: usize, flags: &str, input: &str) -> Child {
    let mut command =
        scratch.command(&format!("classify --data /dev/stdin --collective-timeout 20s {flags}"));
    command.envs([("RANK", rank.to_string()), ("LOCAL_RANK", rank.to_string())]);
    command.envs([("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "2")]);
    command.envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "29500")]);
    start(command.env("FULMEN_JOB_SECRET", scratch.path("")), input)
}

/// Returns once the rank has opened the socket on which it waits for the other.
fn waiting(mut rank: Child) -> Child {
    let descriptors = format!("/proc/{}/fd", rank.id());
    let is_socket = |entry: fs::DirEntry| {
        fs::read_link(entry.path()).is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
    };
    wait_until(|| {
        rank.try_wait().unwrap().is_some() || fs::read_dir(&descriptors).unwrap().flatten().any(is_socket)
    });
    rank
}

#[track_caller]
fn assert_fails_silently((code, said): &(Option<i32>, String)) {
    assert!(*code == Some(1) && !said.contains("error: "), "{code:?}:\n{said}");
}

#[test]
fn a_launched_rank_that_fails_before_joining_tells_rank_0() {
    let scratch = Scratch::new();
    let first = waiting(launched(&scratch, 0, "", &table(60)));
    let second = finish(launched(&scratch, 1, "", ""));
    assert_one_error(&finish(first), &["rank 1 failed", "/dev/stdin", "empty"]);
    assert_fails_silently(&second);
}

#[test]
fn a_signal_ends_the_wait_for_a_rank_that_never_comes() {
    let scratch = Scratch::new();
    let mut first = waiting(launched(&scratch, 0, "", &table(60)));
    kill_process(Pid::from_child(&first), Signal::TERM).unwrap();
    assert_eq!(first.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn a_rank_0_that_fails_before_joining_ends_the_wait_of_a_launched_rank() {
    let scratch = Scratch::new();
    let second = waiting(launched(&scratch, 1, "--collective-timeout 1h", &table(60)));
    assert_one_error(&finish(launched(&scratch, 0, "", "")), &["/dev/stdin", "empty"]);
    assert_fails_silently(&finish(second));
}

#[test]
fn launched_ranks_print_the_same_error_once_and_different_errors_each() {
    let scratch = Scratch::new();
    let [first, second] = [0, 1].map(|rank| launched(&scratch, rank, "", "")).map(finish);
    assert_one_error(&first, &["/dev/stdin", "empty"]);
    assert_fails_silently(&second);

    let flags = ["", "--data missing.csv"];
    let [first, second] = [0, 1].map(|rank| launched(&scratch, rank, flags[rank], "")).map(finish);
    assert_one_error(&first, &["/dev/stdin", "empty"]);
    assert_one_error(&second, &["rank 1: ", "missing.csv"]);
}

#[test]
fn a_launched_rank_prints_the_error_that_rank_0_cannot_hear() {
    for (flags, rows, words) in [
        ("", 0, "empty"),
        ("--collective-timeout 1s", 60, "ranks [0] did not reach"),
        ("--strategy single --resume nowhere", 60, "nowhere"),
    ] {
        assert_one_error(&finish(launched(&Scratch::new(), 1, flags, &table(rows))), &["rank 1: ", words]);
    }
}

#[test]
fn each_node_that_was_started_by_hand_prints_the_cause() {
    let scratch = Scratch::new();
    let node = |rank: usize, flags: &str| {
        let mut command = scratch.command(&format!("classify --num-nodes 2 --max-steps 2 {flags}"));
        command.env("NODE_RANK", rank.to_string()).env("FULMEN_JOB_SECRET", scratch.path(""));
        start(command.envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "29500")]), "")
    };
    for (flags, cause) in [("--seed 7", "`seed`"), ("--data missing.csv", "missing.csv")] {
        let first = waiting(node(0, ""));
        assert_one_error(&finish(node(1, flags)), &["node 1: ", cause]);
        assert_one_error(&finish(first), &[cause]);
    }
}

#[test]
fn a_signal_decides_the_status_though_the_results_cannot_be_printed() {
    let scratch = Scratch::new();
    let mut command = scratch.command("classify --run-dir a --max-steps unlimited --log-every-n-steps 1");
    let job = command.stdout(fs::File::create("/dev/full").unwrap()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until(|| !scratch.logged_steps("a").is_empty());
    kill_process(Pid::from_child(&job), Signal::TERM).unwrap();
    let (code, said) = finish(job);
    assert_eq!(code, Some(143), "{said}");
}

#[test]
fn a_hangup_of_the_whole_job_saves_unless_it_runs_under_nohup() {
    for (wrapper, code) in [("env", 129), ("nohup", 143)] {
        let scratch = Scratch::new();
        let example = scratch.command("classify --devices 2 --run-dir a --max-steps unlimited");
        // The tests themselves may run under `nohup`.
        let mut command = Command::new("env");
        command.args(["--default-signal=HUP", wrapper]);
        command.arg(example.get_program()).args(example.get_args()).args(["--log-every-n-steps", "1"]);
        let mut job = start(command.current_dir(scratch.path("")).process_group(0), "");
        let group = Pid::from_child(&job);
        let newest_step = || scratch.logged_steps("a").last().copied().unwrap_or(0);
        wait_until(|| newest_step() > 0);
        kill_process_group(group, Signal::HUP).unwrap();
        if wrapper == "nohup" {
            let at_hangup = newest_step();
            wait_until(|| job.try_wait().unwrap().is_some() || newest_step() > at_hangup + 20);
            _ = kill_process_group(group, Signal::TERM);
        }
        let (status, said) = finish(job);
        assert_eq!(status, Some(code), "{wrapper}: {said}");
        let saved = fulmen::checkpoint::Checkpoint::open(scratch.path("a/checkpoints/last")).unwrap();
        assert_eq!(saved.progress().global_step(), newest_step());
    }
}

const CASE: &str = "TEST_CASE";

/// In a process of [`run_as_program`], and in its ranks.
fn case() -> Option<String> {
    env::var(CASE).ok()
}

/// Runs the calling test again, as a program with no `Cli`.
fn run_as_program(scratch: &Scratch, case: &str) -> (Option<i32>, String) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    finish(start(command.env(CASE, case).current_dir(scratch.path("")), ""))
}

/// Stands for whatever a spawned rank reads differently.
fn is_spawned() -> bool {
    Cluster::detect().unwrap().is_some()
}

struct Line;

impl Task for Line {
    type Model = Linear;
    type Batch = Tensor<2>;

    fn configure_model(&self, device: &Device) -> Result<Linear> {
        Ok(LinearConfig::new(1, 1).init(device))
    }

    fn configure_optimizers(&self, _: &Linear, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::sgd(0.1))
    }

    fn training_step(&self, model: &Linear, batch: Tensor<2>, _: &mut Step) -> Result<Loss> {
        Ok(model.forward(batch).square().mean().into())
    }

    fn validation_step(&self, model: &Linear, batch: Tensor<2>, step: &mut Step) -> Result<()> {
        step.log("val_loss", model.forward(batch).square().mean());
        Ok(())
    }
}

fn ones() -> DataLoader<Tensor<2>> {
    Source::items(vec![(); 8]).collate(|items, device| Tensor::ones([items.len(), 1], device)).batch_size(2)
}

fn builder() -> TrainerBuilder {
    Trainer::builder().enable_progress_bar(false).enable_model_summary(false).max_steps(2)
}

fn one_process(kind: &str) -> Result<TrainerBuilder, Error> {
    Ok(match kind {
        "dp" => builder().strategy("dp").devices(2),
        "custom" => builder().custom_strategy(Parallel::named("ddp")?),
        name => builder().strategy(name),
    })
}

const KINDS: [&str; 5] = ["auto", "single", "dp", "ddp", "custom"];

fn without_files(builder: TrainerBuilder) -> TrainerBuilder {
    builder.enable_logging(false).enable_checkpointing(false)
}

#[test]
fn a_plain_program_shows_the_error_or_panic_of_its_spawned_rank_once() -> Result<()> {
    let Some(fate) = case() else {
        for fate in ["error", "panic"] {
            let (code, said) = run_as_program(&Scratch::new(), fate);
            assert!(code != Some(0) && said.contains("rank 1 failed"), "{said}");
            assert_eq!(said.matches("bad luck").count(), 1, "{said}");
        }
        return Ok(());
    };
    assert!(!is_spawned() || fate != "panic", "bad luck");
    anyhow::ensure!(!is_spawned(), "bad luck");
    builder().devices(2).build()?.fit(Line, ones())?;
    Ok(())
}

#[test]
fn a_spawned_rank_never_trains_alone_in_place_of_joining() -> Result<()> {
    let Some(kind) = case() else {
        for kind in KINDS {
            let scratch = Scratch::new();
            let (code, said) = run_as_program(&scratch, kind);
            assert_eq!((code, run_folders(&scratch)), (Some(101), 0), "{kind}: {said}");
            assert_eq!(said.matches("one process").count(), 1, "{kind}: {said}");
        }
        return Ok(());
    };
    // A run that every process makes alone does not permit a second.
    without_files(one_process(&kind)?).build()?.fit(Line, ones())?;
    let builder = if is_spawned() { one_process(&kind)? } else { builder().devices(2) };
    builder.build()?.fit(Line, ones())?;
    Ok(())
}

/// Keeps rank 0 out of the collectives until rank 1 is gone, and then ends it without a word.
struct StuckFirst;

impl Callback for StuckFirst {
    fn on_fit_start(&mut self, ctx: &mut Context) -> Result<()> {
        let second = format!("/proc/{}", ctx.all_gather(process::id())?[1]);
        if ctx.is_global_zero() {
            wait_until(|| !Path::new(&second).exists());
            process::exit(3);
        }
        Ok(())
    }
}

#[test]
fn a_stuck_rank_0_is_named_by_the_rank_that_waited_for_it() -> Result<()> {
    let Some(strategy) = case() else {
        let (code, said) = run_as_program(&Scratch::new(), "ddp_spawn");
        assert!(code == Some(3) && said.contains("rank 1: ranks [0] did not reach"), "{code:?}: {said}");
        return Ok(());
    };
    let builder = builder().strategy(&strategy).devices(2).collective_timeout(Duration::from_secs(5));
    without_files(builder).callback(StuckFirst).build()?.fit(Line, ones())?;
    Ok(())
}

#[test]
fn only_rank_0_falls_back_to_one_device_after_a_failed_job() -> Result<()> {
    if case().is_none() {
        let scratch = Scratch::new();
        let (code, said) = run_as_program(&scratch, "fallback");
        assert_eq!((code, run_folders(&scratch)), (Some(0), 1), "{said}");
        return Ok(());
    }
    let differing = builder().devices(2).seed(is_spawned().into());
    assert!(differing.build()?.fit(Line, ones()).is_err());
    builder().build()?.fit(Line, ones())?;
    Ok(())
}

#[test]
fn all_ranks_may_work_alone_before_between_and_after_their_parallel_runs() -> Result<()> {
    let Some(strategy) = case() else {
        for (strategy, finishers) in [("ddp", 2), ("ddp_spawn", 1)] {
            let (code, said) = run_as_program(&Scratch::new(), strategy);
            assert_eq!((code, said.matches("finished").count()), (Some(0), finishers), "{said}");
        }
        return Ok(());
    };
    let mut parallel = builder().strategy(&strategy).devices(2).build()?;
    let work_alone = |parallel: &Trainer| -> Result<()> {
        LearningRateFinder::new().steps(20).run(parallel, Line, ones())?;
        // Trials leave no trace, and a search may need more of them on one rank.
        for _ in 0..1 + usize::from(is_spawned()) {
            parallel.trial().max_steps(1).build()?.fit(Line, ones())?;
        }
        for kind in KINDS {
            let mut trainer = without_files(one_process(kind)?).build()?;
            let fitted = trainer.fit(Line, ones())?;
            trainer.validate(Line, &fitted.model, ones())?;
        }
        Ok(())
    };
    for _ in 0..2 {
        work_alone(&parallel)?;
        assert_eq!(parallel.fit(Line, ones())?.progress.global_step(), 2);
    }
    work_alone(&parallel)?;
    if is_spawned() {
        // A rank that has joined knows its place, and may do work of its own.
        without_files(builder()).build()?.fit(Line, ones())?;
    }
    eprintln!("finished");
    Ok(())
}
