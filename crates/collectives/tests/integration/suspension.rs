//! Deadlines count only the time in which a process runs.

use std::{
    os::unix::process::parent_id,
    process::{self, Command},
    thread,
    time::Duration,
};

use fulmen_collectives::{Error, Job, JobSpec};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::{
    harness::{assert_mentions, assert_sums_ranks, command, future_rank, in_ranks, outcome_of, run, wait},
    rendezvous::launch,
};

const TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than the timeout, and than the time that the ranks of a failed job get.
const SUSPENSION: Duration = Duration::from_secs(4);
/// Lets the other rank begin to wait.
const HEAD_START: Duration = Duration::from_millis(300);

fn start(nodes: usize, processes_per_node: usize) -> Job {
    Job::start(JobSpec::new(nodes, processes_per_node).timeout(TIMEOUT)).unwrap()
}

/// Stops `waiter` and this process. The waiter continues first, so it finds this rank still missing.
fn suspend_with(waiter: u32) {
    thread::sleep(HEAD_START);
    let (own, seconds) = (process::id(), SUSPENSION.as_secs());
    let script = format!(
        "kill -STOP {waiter} {own}; sleep {seconds}; kill -CONT {waiter}; sleep 0.2; kill -CONT {own}"
    );
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
}

fn collective_goes_on(mut command: Command) {
    in_ranks(|| {
        let mut job = start(1, 2);
        let pids = job.group().all_gather_bytes(&process::id().to_le_bytes()).unwrap();
        if job.group().rank() == 1 {
            suspend_with(u32::from_le_bytes(pids[0][..].try_into().unwrap()));
        }
        assert_sums_ranks(&mut job);
        job.close().unwrap();
    });
    outcome_of(&mut command).assert_finished(2);
}

#[test]
fn a_suspended_collective_goes_on() {
    collective_goes_on(command(&[]));
}

#[test]
fn a_suspended_start_goes_on() {
    run(|| {
        if future_rank() == 1 {
            suspend_with(parent_id());
        }
        assert_sums_ranks(&mut start(1, 2));
    })
    .assert_finished(2);
}

#[test]
fn a_node_that_was_suspended_goes_on_waiting_for_rank_0() {
    in_ranks(|| assert_sums_ranks(&mut start(2, 1)));
    let second = launch(&[("NODE_RANK", "1")]);
    thread::sleep(HEAD_START);
    kill_process(Pid::from_child(&second), Signal::STOP).unwrap();
    thread::sleep(SUSPENSION);
    kill_process(Pid::from_child(&second), Signal::CONT).unwrap();
    [launch(&[("NODE_RANK", "0")]), second].map(wait).iter().for_each(|node| node.assert_finished(1));
}

#[test]
fn a_suspended_close_goes_on_waiting_for_the_children() {
    run(|| {
        let job = start(1, 2);
        if job.is_spawned() {
            suspend_with(parent_id());
        }
        job.close().unwrap();
    })
    .assert_finished(2);
}

#[test]
fn a_suspension_does_not_use_up_the_last_moment_of_a_failed_job() {
    run(|| {
        let mut job = start(1, 2);
        job.group().abort("enough");
        if job.is_spawned() {
            suspend_with(parent_id());
        }
    })
    .assert_finished(2);
}

#[test]
fn a_rank_that_is_stopped_alone_is_blamed() {
    run(|| {
        let mut job = start(1, 2);
        if job.is_spawned() {
            kill_process(getpid(), Signal::STOP).unwrap();
            thread::sleep(Duration::MAX);
        }
        job.group().set_timeout(Duration::from_millis(500));
        assert!(matches!(job.group().barrier(), Err(Error::Timeout { missing, .. }) if missing == [1]));
        assert_mentions(job.close(), &["ranks [1] did not reach barrier"]);
    })
    .assert_finished(1);
}

#[cfg(feature = "mpi")]
mod with_mpi {
    use std::{env, fs};

    use super::*;

    fn over_mpi() -> Command {
        let mut mpirun = crate::harness::mpirun(2);
        mpirun.env("FULMEN_TRANSPORT", "mpi");
        mpirun
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn a_suspended_collective_goes_on() {
        collective_goes_on(over_mpi());
    }

    #[test]
    #[ignore = "needs mpirun"]
    fn a_suspended_start_goes_on() {
        in_ranks(|| {
            // Before MPI is up, only a file can tell rank 1 which process rank 0 is.
            let path = env::temp_dir().join(format!("fulmen-rank-0-of-{}", parent_id()));
            if future_rank() == 0 {
                fs::write(&path, process::id().to_string()).unwrap();
            } else {
                let first = loop {
                    match fs::read_to_string(&path).unwrap_or_default().parse() {
                        Ok(pid) => break pid,
                        Err(_) => thread::sleep(Duration::from_millis(10)),
                    }
                };
                fs::remove_file(&path).unwrap();
                suspend_with(first);
            }
            assert_sums_ranks(&mut start(1, 2));
        });
        outcome_of(&mut over_mpi()).assert_finished(2);
    }
}
