//! One suite, run against every transport.

use std::{thread, time::Duration};

use fulmen_collectives::{Error, Job};

use crate::harness::{self, assert_blames, assert_mentions, in_ranks, outcome_of};

macro_rules! suite {
    ($($(#[$condition:meta])* $test:ident: $ranks:literal,)*) => {
        mod tcp {
            $(#[test]
            $(#[$condition])*
            fn $test() {
                super::run_suite_test($ranks, super::$test, crate::harness::command(&[]));
            })*
        }

        #[cfg(target_os = "linux")]
        mod shared_memory {
            $(#[test]
            $(#[$condition])*
            fn $test() {
                super::run_suite_test($ranks, super::$test, crate::harness::command(&[]));
            })*
        }

        #[cfg(feature = "gloo")]
        mod gloo {
            $(#[test]
            $(#[$condition])*
            fn $test() {
                super::run_suite_test($ranks, super::$test, crate::harness::command(&["FULMEN_TRANSPORT=gloo"]));
            })*
        }

        #[cfg(feature = "mpi")]
        mod mpi {
            $(#[test]
            $(#[$condition])*
            #[ignore = "needs mpirun"]
            fn $test() {
                let mut mpirun = crate::harness::mpirun($ranks);
                mpirun.env("FULMEN_TRANSPORT", "mpi");
                super::run_suite_test($ranks, super::$test, mpirun);
            })*
        }
    };
}

suite! {
    all_reduce_gives_the_bits_of_a_sum_in_rank_order: 3,
    reduce_scatter_and_all_gather_make_an_all_reduce: 3,
    parts_of_any_size_reach_their_owners_and_come_back: 3,
    broadcast_delivers_any_length_from_any_root: 3,
    gathered_bytes_may_differ_in_length: 3,
    more_ranks_than_cores_stay_in_step: 7,
    different_lengths_are_an_error_on_every_rank: 3,
    different_collectives_are_an_error_on_every_rank: 2,
    different_roots_are_an_error_on_every_rank: 2,
    parts_that_are_cut_differently_are_an_error: 2,
    long_sums_keep_their_order_on_many_ranks: 7,
    a_disagreement_names_the_key_and_both_values: 3,
    an_abort_reaches_every_rank_with_its_cause: 3,
    an_abort_does_not_spoil_a_finished_collective: 3,
    a_rank_that_leaves_early_is_named: 3,
    a_late_rank_is_named_after_the_timeout: 3,
    #[cfg(unix)]
    signals_do_not_break_collectives: 2,
    parked_ranks_outwait_the_timeout_and_end_with_the_job: 3,
    // On Windows `process::exit` cannot be told from a kill.
    #[cfg(unix)]
    parked_ranks_end_cleanly_when_rank_0_exits: 3,
    parked_ranks_hear_of_an_abort: 3,
}

fn run_suite_test(ranks: usize, test: fn(Job), mut command: std::process::Command) {
    in_ranks(|| test(harness::start(1, ranks)));
    outcome_of(&mut command).assert_finished(ranks);
}

/// Empty, fewer than ranks, either side of the switch to two rounds, and several rounds of any transport.
const LENGTHS: [usize; 6] = [0, 1, 2, 2730, 2731, 800_003];

/// Values of such different magnitudes that the order of a sum shows in its bits.
fn values_of(rank: usize, len: usize) -> Vec<f32> {
    (0..len)
        .map(|i| ((i * 31 + rank * 17) % 1009) as f32 / 7.0 * [1e4, -1.0, 1e-3, 3.0][(i + rank) % 4])
        .collect()
}

fn sum_over(mut ranks: impl Iterator<Item = usize>, len: usize) -> Vec<f32> {
    let first = values_of(ranks.next().unwrap(), len);
    ranks
        .fold(first, |sum, rank| sum.iter().zip(values_of(rank, len)).map(|(sum, term)| sum + term).collect())
}

fn same_bits(left: &[f32], right: &[f32]) -> bool {
    bytemuck::cast_slice::<f32, u8>(left) == bytemuck::cast_slice::<f32, u8>(right)
}

fn bytes_of(rank: usize, len: usize) -> Vec<u8> {
    (0..len).map(|i| ((i + rank) % 251) as u8).collect()
}

fn all_reduce_gives_the_bits_of_a_sum_in_rank_order(mut job: Job) {
    assert!(!same_bits(&sum_over(0..3, 100), &sum_over((0..3).rev(), 100)), "the data must show the order");
    let group = job.group();
    for len in LENGTHS {
        let mut values = values_of(group.rank(), len);
        group.all_reduce(&mut values).unwrap();
        assert!(same_bits(&values, &sum_over(0..3, len)), "{len} values");
    }
    job.close().unwrap();
}

fn reduce_scatter_and_all_gather_make_an_all_reduce(mut job: Job) {
    let group = job.group();
    assert_eq!(group.shard(8), [0..3, 3..6, 6..8][group.rank()]);
    for len in LENGTHS {
        let (mut values, sum) = (values_of(group.rank(), len), sum_over(0..3, len));
        let mut expected = values.clone();
        let shard = group.reduce_scatter(&mut values).unwrap();
        expected[shard.clone()].copy_from_slice(&sum[shard]);
        assert!(same_bits(&values, &expected), "{len} values, scattered");
        group.all_gather(&mut values).unwrap();
        assert!(same_bits(&values, &sum), "{len} values, gathered");
    }
}

fn parts_of_any_size_reach_their_owners_and_come_back(mut job: Job) {
    fn lend(parts: &mut [Vec<Vec<f32>>]) -> Vec<Vec<&mut [f32]>> {
        parts.iter_mut().map(|part| part.iter_mut().map(Vec::as_mut_slice).collect()).collect()
    }
    let (group, lengths) = (job.group(), [&LENGTHS[..], &[], &[5, 3000]]);
    let rank = group.rank();
    let filled = |fill: &dyn Fn(usize) -> Vec<f32>| {
        lengths.map(|part| part.iter().copied().map(fill).collect::<Vec<_>>())
    };
    let (mut parts, sums) = (filled(&|len| values_of(rank, len)), filled(&|len| sum_over(0..3, len)));
    assert_mentions(group.reduce_scatter_parts(&mut lend(&mut parts[..2])), &["2 parts", "3 ranks"]);

    let mut expected = parts.clone();
    expected[rank].clone_from(&sums[rank]);
    group.reduce_scatter_parts(&mut lend(&mut parts)).unwrap();
    assert!(parts == expected, "scattered");
    group.all_gather_parts(&mut lend(&mut parts)).unwrap();
    assert!(parts == sums, "gathered");
}

fn broadcast_delivers_any_length_from_any_root(mut job: Job) {
    let group = job.group();
    assert_mentions(group.broadcast(3, &mut Vec::new()), &["rank 3", "0 to 2"]);
    for (root, len) in [(0, 0), (1, 5), (2, 1 << 20), (0, (2 << 20) + 1)] {
        let mut bytes = if group.rank() == root { bytes_of(root, len) } else { vec![9; 7] };
        group.broadcast(root, &mut bytes).unwrap();
        assert!(bytes == bytes_of(root, len), "{len} bytes");
    }
}

fn gathered_bytes_may_differ_in_length(mut job: Job) {
    let group = job.group();
    for lengths in [[0, 0, 0], [100, 0, 7], [1 << 20, (2 << 20) + 1, 3]] {
        let expected: Vec<_> = (0..3).map(|rank| bytes_of(rank, lengths[rank])).collect();
        assert!(group.all_gather_bytes(&expected[group.rank()]).unwrap() == expected, "{lengths:?} bytes");
    }
}

fn more_ranks_than_cores_stay_in_step(mut job: Job) {
    let group = job.group();
    for step in 0..200 {
        let expected: Vec<_> = (0..7).map(|rank| vec![step, rank]).collect();
        assert_eq!(group.all_gather_bytes(&expected[group.rank()]).unwrap(), expected);
    }
}

fn different_lengths_are_an_error_on_every_rank(mut job: Job) {
    let mut values = vec![0.0; [4, 4, 500_000][job.group().rank()]];
    let words = ["rank 2 called all_reduce of 500000 values", "rank 0 called all_reduce of 4 values"];
    assert_mentions(job.group().all_reduce(&mut values), &words);
    assert!(matches!(job.group().barrier(), Err(Error::Mismatch { rank: 2, .. })));
}

fn different_collectives_are_an_error_on_every_rank(mut job: Job) {
    let group = job.group();
    let result = if group.rank() == 0 { group.barrier() } else { group.all_gather(&mut []) };
    assert_mentions(result, &["rank 1 called all_gather", "rank 0 called barrier"]);
}

fn different_roots_are_an_error_on_every_rank(mut job: Job) {
    let group = job.group();
    assert_mentions(group.broadcast(group.rank(), &mut vec![1]), &["from rank 1", "from rank 0"]);
}

fn parts_that_are_cut_differently_are_an_error(mut job: Job) {
    let mut values = [0.0; 10];
    let (first, second) = values.split_at_mut(3 + job.group().rank());
    let outcome = job.group().all_gather_parts(&mut [vec![first], vec![second]]);
    assert_mentions(outcome, &["rank 1 called all_gather of 10 values, cut as"]);
}

fn long_sums_keep_their_order_on_many_ranks(mut job: Job) {
    let (group, len) = (job.group(), 3_000_001);
    let (mut values, sum) = (values_of(group.rank(), len), sum_over(0..7, len));
    let mut scattered = values.clone();
    group.all_reduce(&mut values).unwrap();
    assert!(same_bits(&values, &sum));
    // Far more buffers than a transport has in flight.
    let mut parts =
        Vec::from_iter(scattered.chunks_mut(len / 7 + 1).map(|part| part.chunks_mut(5000).collect()));
    group.reduce_scatter_parts(&mut parts).unwrap();
    group.all_gather_parts(&mut parts).unwrap();
    assert!(same_bits(&scattered, &sum));
}

fn a_disagreement_names_the_key_and_both_values(mut job: Job) {
    let (group, pair) = (job.group(), |key: &str, value: &str| (key.to_owned(), value.to_owned()));
    let mut values = vec![pair("seed", "1"), pair("model", "mlp")];
    values.rotate_left(group.rank() % 2);
    group.require_agreement(&values).unwrap();

    let differing = [pair("seed", "1"), pair("model", ["mlp", "mlp", "cnn"][group.rank()])];
    assert_mentions(
        group.require_agreement(&differing),
        &["on model", "rank 0 has `mlp`", "rank 2 has `cnn`"],
    );

    values.extend((group.rank() == 1).then(|| pair("extra", "")));
    assert_mentions(group.require_agreement(&values), &["on extra", "rank 0 has no such value", "rank 1"]);
}

fn an_abort_reaches_every_rank_with_its_cause(mut job: Job) {
    let group = job.group();
    if group.rank() == 1 {
        group.abort(&format!("the disk is full {}", "€".repeat(5000)));
    }
    assert_blames(group.all_reduce(&mut vec![0.0; 500_000]), 1, "the disk is full €");
    group.abort("a consequence");
    assert_blames(job.close(), 1, "the disk is full");
}

fn an_abort_does_not_spoil_a_finished_collective(mut job: Job) {
    let group = job.group();
    if group.rank() == 2 {
        thread::sleep(Duration::from_millis(50));
    }
    group.barrier().unwrap();
    if group.rank() == 2 {
        group.abort("afterwards");
    }
    assert_blames(group.barrier(), 2, "afterwards");
}

fn a_rank_that_leaves_early_is_named(mut job: Job) {
    if job.group().rank() != 2 {
        assert_blames(job.group().barrier(), 2, "left the job before barrier");
    }
}

fn a_late_rank_is_named_after_the_timeout(mut job: Job) {
    match job.group().rank() {
        0 => {
            job.group().set_timeout(Duration::from_secs(1));
            assert!(matches!(job.group().barrier(), Err(Error::Timeout { missing, .. }) if missing == [1]));
        }
        1 => {
            thread::sleep(Duration::from_secs(2));
            assert_blames(job.group().barrier(), 1, "did not reach barrier");
        }
        _ => assert_blames(job.group().barrier(), 1, "did not reach barrier within 1s"),
    }
}

#[cfg(unix)]
#[allow(unsafe_code)]
fn signals_do_not_break_collectives(mut job: Job) {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: all zeroes is a valid `sigaction`, here one without SA_RESTART, and the handler does nothing.
    let this_thread = unsafe {
        let action = libc::sigaction { sa_sigaction: ignore as *const () as usize, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGUSR2, &action, std::ptr::null_mut());
        libc::pthread_self()
    };
    static DONE: AtomicBool = AtomicBool::new(false);
    let interrupter = thread::spawn(move || {
        while !DONE.load(Relaxed) {
            // SAFETY: that thread is alive, because it joins this one or ends the process.
            unsafe { libc::pthread_kill(this_thread, libc::SIGUSR2) };
            thread::sleep(Duration::from_millis(1));
        }
    });
    for step in 0..10 {
        if job.group().rank() == step % 2 {
            thread::sleep(Duration::from_millis(10));
        }
        harness::assert_sums_ranks(&mut job);
    }
    DONE.store(true, Relaxed);
    interrupter.join().unwrap();
}

fn parked_ranks_outwait_the_timeout_and_end_with_the_job(mut job: Job) {
    let order = bytes_of(0, (1 << 20) + 1);
    if job.group().rank() == 0 {
        assert_mentions(job.wait(), &["rank 0"]);
        thread::sleep(Duration::from_millis(300));
        job.group().broadcast(0, &mut vec![7]).unwrap();
        job.group().broadcast(0, &mut order.clone()).unwrap();
    } else {
        job.group().set_timeout(Duration::from_millis(10));
        assert_eq!(job.wait().unwrap(), Some(vec![7]));
        job.group().set_timeout(Duration::MAX);
        assert!(job.wait().unwrap() == Some(order));
        assert_eq!(job.wait().unwrap(), None);
        assert_eq!(job.wait().unwrap(), None);
    }
    job.close().unwrap();
}

#[cfg(unix)]
fn parked_ranks_end_cleanly_when_rank_0_exits(mut job: Job) {
    if job.group().rank() == 0 {
        harness::finish();
    }
    assert_eq!(job.wait().unwrap(), None);
}

fn parked_ranks_hear_of_an_abort(mut job: Job) {
    match job.group().rank() {
        0 => job.group().abort("out of memory"),
        _ => assert_blames(job.wait(), 0, "out of memory"),
    }
}
