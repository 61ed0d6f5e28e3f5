//! Spawning ranks, and what happens when processes end.

use std::{cell::RefCell, env, process, thread, time::Duration};

use fulmen_collectives::{Cluster, Job, JobSpec, internal::share_failure};

use crate::harness::{
    KILLED, assert_blames, assert_mentions, assert_sums_ranks, command, die, future_rank, get_stuck,
    in_ranks, kill, outcome_of, run, say, start,
};

/// The same tests, the way that they run on macOS.
#[cfg(target_os = "linux")]
mod tcp {
    macro_rules! again {
        ($($test:ident,)*) => { $(#[test] fn $test() { super::$test() })* };
    }

    again! {
        a_job_can_live_in_a_thread_local,
        ranks_with_different_identities_are_refused,
        a_killed_rank_is_named_with_its_signal,
        an_exiting_rank_is_named_with_its_status,
        a_panicking_rank_is_named,
        the_only_child_ending_before_it_joins_ends_the_start,
        a_childs_early_failure_is_left_to_its_parent_to_print,
        closing_reports_a_child_that_fails_afterwards,
        a_failed_job_gives_children_a_moment_and_then_kills_them,
        closing_kills_a_child_that_outstays_the_timeout,
        children_of_a_killed_parent_get_an_error_or_are_ended,
        a_child_that_never_joined_ends_with_its_parent,
        a_subprocess_of_a_rank_is_no_rank,
    }
}

const EXIT_STATUS: &str = if cfg!(windows) { "exit code" } else { "exit status" };

#[test]
fn a_test_can_spawn_ranks_directly() {
    let mut job = start(2, 2);
    let (spawned, group) = (job.is_spawned(), job.group());
    let place = [group.node_rank(), group.local_rank(), group.local_size(), spawned.into()].map(|n| n as u8);
    assert_eq!(
        group.all_gather_bytes(&place).unwrap(),
        [[0, 0, 2, 0], [0, 1, 2, 1], [1, 0, 2, 1], [1, 1, 2, 1]]
    );
    job.close().unwrap();
}

#[test]
fn ranks_of_a_test_run_that_test_alone() {
    let mut tests = process::Command::new(env::current_exe().unwrap());
    tests.args(["a_test_can_spawn_ranks_directly", "lifecycle::a_job_can_live_in_a_thread_local"]);
    for threads in ["1", "2"] {
        let output = tests.env("RUST_TEST_THREADS", threads).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 2 passed"), "{output:?}");
    }
}

#[test]
fn a_job_can_live_in_a_thread_local() {
    thread_local!(static JOB: RefCell<Option<Job>> = const { RefCell::new(None) });
    run(|| {
        let on_test_thread = thread::Builder::new().name(thread::current().name().unwrap().to_owned());
        let work = || JOB.with_borrow_mut(|job| assert_sums_ranks(job.insert(start(1, 2))));
        on_test_thread.spawn(work).unwrap().join().unwrap();
        assert_no_children();
    })
    .assert_finished(2);
}

fn assert_no_children() {
    // Windows leaves nothing to reap.
    #[cfg(unix)]
    assert_eq!(
        rustix::process::wait(rustix::process::WaitOptions::NOHANG).err(),
        Some(rustix::io::Errno::CHILD)
    );
}

#[test]
fn one_rank_needs_no_other_process() {
    let mut job = start(1, 1);
    let (group, mut values) = (job.group(), vec![1.5; 10_000]);
    group.all_reduce(&mut values).unwrap();
    assert_eq!(values, [1.5; 10_000]);
    assert_eq!(group.all_gather_bytes(&[1]).unwrap(), [[1]]);
    group.abort("alone");
    assert_blames(group.barrier(), 0, "alone");
}

#[test]
fn senseless_specs_are_refused() {
    assert_mentions(Job::start(JobSpec::new(0, 2)), &["0 node", "at least 1"]);
    assert_mentions(Job::start(JobSpec::new(usize::MAX, 2)), &["the most is 512"]);
    assert_mentions(Job::start(JobSpec::new(1, 2).timeout(Duration::ZERO)), &["timeout of 0"]);
    let from_unnamed_thread = thread::spawn(|| Job::start(JobSpec::new(1, 2))).join().unwrap();
    assert_mentions(from_unnamed_thread, &["test's thread"]);
}

#[test]
fn ranks_with_different_identities_are_refused() {
    run(|| {
        let identity = vec![("lr".to_owned(), ["0.1", "0.2"][future_rank()].to_owned())];
        assert_mentions(
            Job::start(JobSpec::new(1, 2).identity(identity)),
            &["lr", "`0.1`", "rank 1 has `0.2`"],
        );
    })
    .assert_finished(2);
}

fn survivors_hear_of_rank_1(end: fn(Job), words: &str) {
    run(|| {
        let mut job = start(1, 3);
        if job.group().rank() == 1 {
            return end(job);
        }
        assert_blames(job.group().barrier(), 1, words);
        drop(job);
        assert_no_children();
    })
    .assert_finished(2);
}

#[test]
fn a_killed_rank_is_named_with_its_signal() {
    survivors_hear_of_rank_1(|_job| die(), KILLED);
}

#[test]
fn an_exiting_rank_is_named_with_its_status() {
    survivors_hear_of_rank_1(|_job| process::exit(7), &format!("{EXIT_STATUS}: 7"));
}

#[test]
fn a_panicking_rank_is_named() {
    survivors_hear_of_rank_1(|_job| panic!("on purpose"), "panicked");
}

#[test]
fn the_only_child_ending_before_it_joins_ends_the_start() {
    run(|| {
        if future_rank() == 1 {
            process::exit(0);
        }
        assert_blames(Job::start(JobSpec::new(1, 2)), 1, "before joining the job");
    })
    .assert_finished(1);
}

#[test]
fn a_childs_early_failure_is_left_to_its_parent_to_print() {
    run(|| match future_rank() {
        0 => assert_blames(Job::start(JobSpec::new(1, 2)), 1, "no such file"),
        _ => assert!(share_failure("no such file")),
    })
    .assert_finished(2);
}

/// Over TCP, a rank that comes after the job has failed is killed, and hears no cause.
#[cfg(target_os = "linux")]
#[test]
fn a_child_that_ends_before_joining_ends_the_start() {
    run(|| {
        if future_rank() == 2 {
            process::exit(0);
        }
        assert_blames(Job::start(JobSpec::new(1, 3)), 2, "before joining the job with exit status: 0");
    })
    .assert_finished(2);
}

#[test]
fn closing_reports_a_child_that_fails_afterwards() {
    run(|| {
        let job = start(1, 2);
        if job.is_spawned() {
            drop(job);
            process::exit(3);
        }
        assert_blames(job.close(), 1, &format!("{EXIT_STATUS}: 3"));
    })
    .assert_finished(1);
}

#[test]
fn a_failed_job_gives_children_a_moment_and_then_kills_them() {
    run(|| {
        let mut job = start(1, 3);
        match job.group().rank() {
            0 => job.group().abort("enough"),
            1 => thread::sleep(Duration::from_millis(500)),
            _ => get_stuck(),
        }
        drop(job);
        assert_no_children();
    })
    .assert_finished(2);
}

#[test]
fn closing_kills_a_child_that_outstays_the_timeout() {
    run(|| {
        let mut job = start(1, 2);
        if job.is_spawned() {
            get_stuck();
        }
        job.group().set_timeout(Duration::from_millis(100));
        assert_blames(job.close(), 1, "still ran");
        assert_no_children();
    })
    .assert_finished(1);
}

#[cfg(windows)]
#[test]
fn children_of_a_killed_parent_are_ended() {
    let outcome = run(|| {
        let job = start(1, 3);
        if job.is_spawned() {
            get_stuck();
        }
        die();
    });
    assert_eq!(outcome.status.code(), Some(9), "{}", outcome.log);
}

#[cfg(unix)]
#[test]
fn children_of_a_killed_parent_get_an_error_or_are_ended() {
    run(|| {
        let mut job = start(1, 3);
        match job.group().rank() {
            0 => die(),
            1 => assert_blames(job.wait(), 0, "killed"),
            _ => get_stuck(),
        }
    })
    .assert_finished(1);
}

#[test]
fn a_child_that_never_joined_ends_with_its_parent() {
    let outcome = run(|| {
        if future_rank() == 1 {
            // There a rank is guarded only from a moment after its start.
            if cfg!(windows) {
                thread::sleep(Duration::from_secs(1));
            }
            say("killing the parent");
            let invitation: serde_json::Value = env::var("FULMEN_INVITATION").unwrap().parse().unwrap();
            kill(invitation["parent"].as_u64().unwrap() as u32);
            get_stuck();
        }
        start(1, 2);
    });
    assert!(outcome.log.contains("killing the parent"), "{}", outcome.log);
    outcome.assert_finished(0);
}

#[test]
fn a_subprocess_of_a_rank_is_no_rank() {
    const HELPER: &str = "FULMEN_TEST_HELPER";
    in_ranks(|| {
        if env::var_os(HELPER).is_some() {
            return assert!(Cluster::detect().unwrap().is_none());
        }
        let job = start(1, 2);
        outcome_of(command(&[]).env(HELPER, "1")).assert_finished(1);
        job.close().unwrap();
    });
    outcome_of(&mut command(&[])).assert_finished(2);
}

#[test]
fn a_spawned_rank_joins_only_one_job() {
    run(|| {
        let job = start(1, 2);
        if job.is_spawned() {
            assert_mentions(Job::start(JobSpec::new(1, 2)), &["only one job"]);
        }
    })
    .assert_finished(2);
}

#[cfg(target_os = "linux")]
#[test]
fn shared_memory_is_nameless_private_and_released() {
    use std::{fs, os::unix::fs::MetadataExt};

    let mappings = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines().filter(|line| line.ends_with("/memfd:fulmen-job (deleted)")).count()
    };
    // Rank 0 holds the descriptor only until all have joined, so a rank that has yet to join looks at it.
    let modes_in_parent = || -> Vec<u32> {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", std::os::unix::process::parent_id())).unwrap();
        (descriptors.map(|entry| entry.unwrap().path()))
            .filter(|path| {
                fs::read_link(path).is_ok_and(|target| target.to_string_lossy().contains("fulmen-job"))
            })
            .map(|path| fs::metadata(path).unwrap().mode() & 0o777)
            .collect()
    };
    run(|| {
        if future_rank() == 1 {
            assert_eq!(modes_in_parent(), [0o600]);
        }
        let job = start(1, 2);
        assert_eq!(mappings(), 1);
        job.close().unwrap();
        assert_eq!(mappings(), 0);
    })
    .assert_finished(2);
}
