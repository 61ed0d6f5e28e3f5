//! Jobs that go on when ranks are lost.

use std::{thread, time::Duration};

use fulmen_collectives::{Error, Group, Job, JobSpec, Result};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::{
    harness::{assert_blames, die, die_after, in_ranks, run, wait},
    network::{free_port, node, node_rank},
};

fn start(nodes: usize, per_node: usize, min_ranks: usize) -> Job {
    let mut spec = JobSpec::new(nodes, per_node);
    spec.min_ranks = Some(min_ranks);
    Job::start(spec).unwrap()
}

/// Sums until a collective fails, and returns how many did not.
fn sum_until_error(group: &mut Group) -> (u8, Error) {
    let (mut sums, size) = (0_u8, group.world_size() as f32);
    loop {
        let mut values = vec![1.0; 300_000];
        if let Err(error) = group.all_reduce(&mut values) {
            return (sums, error);
        }
        assert!(values.iter().all(|&sum| sum == size));
        sums = sums.wrapping_add(1);
    }
}

fn despite_losses<T>(mut collective: impl FnMut() -> Result<T>) -> T {
    loop {
        match collective() {
            Err(Error::RanksLost(_)) => {}
            outcome => return outcome.unwrap(),
        }
    }
}

#[test]
fn a_sum_completes_on_all_survivors_or_on_none() {
    run(|| {
        let mut job = start(1, 6, 1);
        let group = job.group();
        let slot = group.rank() as u64;
        if slot > 0 {
            // Some die while the others regroup.
            let life = Duration::from_millis([0, 400, 200, 215, 600, 602][slot as usize]);
            die_after(life);
        }
        let mut total = 0_u8;
        while group.world_size() > 1 {
            let (sums, error) = sum_until_error(group);
            assert!(matches!(&error, Error::RanksLost(cause) if cause.contains("killed")), "{error}");
            total = total.wrapping_add(sums);
            let totals = despite_losses(|| group.all_gather_bytes(&[total]));
            assert_eq!(totals, vec![[total]; group.world_size()]);
        }
        assert_eq!(group.generation(), 5);
        job.close().unwrap();
    })
    .assert_finished(1);
}

#[test]
fn too_few_survivors_end_the_job() {
    run(|| {
        let mut job = start(1, 3, 3);
        job.group().barrier().unwrap();
        if job.group().rank() == 1 {
            die();
        }
        assert_blames(job.group().barrier(), 1, "leaves 2 rank(s), fewer than min_ranks = 3");
    })
    .assert_finished(2);
}

#[test]
fn an_abort_is_not_survived() {
    run(|| {
        let mut job = start(1, 3, 1);
        if job.group().rank() == 2 {
            job.group().abort("a bad item");
        }
        assert_blames(job.group().barrier(), 2, "a bad item");
    })
    .assert_finished(3);
}

#[test]
fn a_frozen_rank_is_given_up_and_cannot_go_on_when_it_wakes() {
    in_ranks(|| {
        let mut job = start(3, 1, 2);
        let group = job.group();
        if node_rank() == 1 {
            kill_process(getpid(), Signal::STOP).unwrap();
            // The signal may go to another thread, and stop this one only a moment later.
            thread::sleep(Duration::from_millis(200));
            return assert_blames(group.barrier(), 1, "the job has gone on without it");
        }
        assert!(sum_until_error(group).1.to_string().starts_with("rank 1 is lost: it was silent for 2s"));
        assert_eq!((group.rank(), group.launched_ranks()), (node_rank() / 2, vec![0, 2]));
        group.all_reduce(&mut [0.0]).unwrap();
    });
    let port = free_port();
    let [first, frozen, last] =
        [0, 1, 2].map(|number| node(number, &port, &[("FULMEN_HEARTBEAT_TIMEOUT", "2")]));
    [first, last].map(wait).iter().for_each(|node| node.assert_finished(1));
    kill_process(Pid::from_child(&frozen), Signal::CONT).unwrap();
    wait(frozen).assert_finished(1);
}

#[test]
fn a_rank_that_is_alive_but_stuck_is_given_up_at_the_timeout() {
    run(|| {
        let mut job = start(1, 3, 2);
        job.group().set_timeout(Duration::from_secs(1));
        if job.group().rank() == 2 {
            crate::harness::get_stuck();
        }
        assert!(
            job.group().barrier().unwrap_err().to_string().contains("rank 2 is lost: it kept the others")
        );
        job.group().set_timeout(Duration::from_secs(60));
        job.group().barrier().unwrap();
        job.close().unwrap();
    })
    .assert_finished(2);
}

#[test]
fn new_processes_take_a_lost_place_and_a_further_one() {
    in_ranks(|| {
        let mut job = start(2, 2, 2);
        let group = job.group();
        if group.is_joining() {
            group.enter().unwrap();
        } else if node_rank() == 1 {
            die();
        }
        while group.launched_ranks() != [0, 1, 2, 3, 4, 5] {
            let mut waiting = vec![u8::from(group.has_joiners())];
            if group.broadcast(0, &mut waiting).is_ok() && waiting == [1] {
                despite_losses(|| group.admit());
            }
            thread::sleep(Duration::from_millis(5));
        }
        let mut sum = [group.rank() as f32];
        group.all_reduce(&mut sum).unwrap();
        assert_eq!(sum, [15.0]);
        job.close().unwrap();
    });
    let port = free_port();
    let first = node(0, &port, &[]);
    wait(node(1, &port, &[])).assert_finished(0);
    [node(1, &port, &[]), node(2, &port, &[]), first]
        .map(wait)
        .iter()
        .for_each(|node| node.assert_finished(2));
}
