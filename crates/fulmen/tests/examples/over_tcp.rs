//! Spawned ranks as they run on macOS and Windows: over loopback TCP, and with no help from Linux's kernel.

use std::fs;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};

use crate::process::Scratch;
use crate::spawned::{assert_one_error, finish, start, table, wait_until};

fn over_tcp(scratch: &Scratch, line: &str) -> Command {
    let mut command = scratch.command(line);
    command.env("FULMEN_TRANSPORT", "tcp");
    command
}

#[test]
fn the_weights_are_those_of_shared_memory() {
    // With three ranks, the order of a sum shows in its bits.
    for strategy in ["ddp", "ddp_spawn", "fsdp"] {
        let scratch = Scratch::new();
        let line = format!("classify --devices 3 --strategy {strategy} --max-steps 6 --run-dir");
        scratch.run(&format!("{line} shm"));
        let (code, said) = finish(start(&mut over_tcp(&scratch, &format!("{line} tcp")), ""));
        assert_eq!(code, Some(0), "{strategy}: {said}");
        assert!(scratch.have_equal_weights("shm", "tcp"), "{strategy}");
    }
}

/// A job that has made a step, and its spawned rank.
fn training(scratch: &Scratch) -> (Child, Pid) {
    let line = "classify --devices 2 --strategy ddp --run-dir a --max-steps unlimited --log-every-n-steps 1";
    let job = start(&mut over_tcp(scratch, line), "");
    wait_until(|| !scratch.logged_steps("a").is_empty());
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.id())).unwrap();
    let is_rank = |id: &&str| fs::read_to_string(format!("/proc/{id}/comm")).unwrap() == "classify\n";
    let rank = children.split_whitespace().find(is_rank).unwrap().parse().unwrap();
    (job, Pid::from_raw(rank).unwrap())
}

#[test]
fn a_killed_rank_is_named() {
    let scratch = Scratch::new();
    let (job, rank) = training(&scratch);
    kill_process(rank, Signal::KILL).unwrap();
    assert_one_error(&finish(job), &["rank 1 failed", "SIGKILL"]);
}

#[test]
fn a_killed_parent_leaves_no_rank() {
    let scratch = Scratch::new();
    let (mut job, rank) = training(&scratch);
    job.kill().unwrap();
    // A zombie has no command line.
    wait_until(|| fs::read(format!("/proc/{}/cmdline", rank.as_raw_pid())).unwrap_or_default().is_empty());
    let (code, said) = finish(job);
    assert!(code.is_none() && !said.contains("panicked"), "{said}");
}

#[test]
fn the_error_of_a_rank_that_cannot_read_the_data_is_printed_once() {
    let scratch = Scratch::new();
    let job = start(&mut over_tcp(&scratch, "classify --data /dev/stdin --devices 2"), &table(60));
    assert_one_error(&finish(job), &["before joining", "/dev/stdin", "empty"]);
}
