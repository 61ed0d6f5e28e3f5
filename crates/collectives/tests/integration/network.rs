//! Jobs over TCP: finding rank 0, visitors that are not ranks, deaths, and real networks.

use std::{
    env, fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::Child,
    thread,
    time::Duration,
};

use fulmen_collectives::{Job, JobSpec, internal::share_failure};

use crate::{
    harness::{
        HOSTS, assert_blames, assert_mentions, assert_sums_ranks, command, die_after, in_ranks, on_hosts,
        outcome_of, start, wait,
    },
    rendezvous::launch,
};

pub(crate) fn free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string()
}

pub(crate) fn node(number: usize, port: &str, more: &[(&str, &str)]) -> Child {
    let number = number.to_string();
    launch(&[&[("NODE_RANK", &*number), ("MASTER_PORT", port), ("FULMEN_TRANSPORT", "gloo")], more].concat())
}

pub(crate) fn node_rank() -> usize {
    env::var("NODE_RANK").unwrap().parse().unwrap()
}

fn run_nodes<const N: usize>(finished: [usize; N]) {
    let port = free_port();
    let nodes: [_; N] = std::array::from_fn(|number| node(number, &port, &[]));
    nodes.map(wait).iter().zip(finished).for_each(|(node, ranks)| node.assert_finished(ranks));
}

fn visit(port: &str) -> TcpStream {
    loop {
        match TcpStream::connect(format!("127.0.0.1:{port}")) {
            Ok(visitor) if visitor.local_addr().ok() != visitor.peer_addr().ok() => return visitor,
            _ => thread::sleep(Duration::from_millis(5)),
        }
    }
}

#[test]
fn strangers_garbage_and_stalled_connections_delay_nobody() {
    in_ranks(|| {
        // Less than a connection may take to greet, so waiting for any visitor would fail the job.
        let timeout = Duration::from_secs([60, 4][node_rank()]);
        assert_sums_ranks(&mut Job::start(JobSpec::new(2, 2).timeout(timeout)).unwrap());
    });
    let port = free_port();
    let first = node(0, &port, &[]);
    let mut stalled = Vec::from_iter((0..400).map(|_| visit(&port)));
    stalled[399].write_all(&[100, 0, 0, 0, 1]).unwrap();
    let unproved = [&[60, 0, 0, 0][..], &[0; 60]].concat();
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 4], &unproved] {
        let (mut visitor, mut heard) = (visit(&port), Vec::new());
        visitor.write_all(garbage).unwrap();
        _ = visitor.read_to_end(&mut heard);
        assert!(heard.len() <= 28, "it gets the challenge, and nothing else");
    }
    [node(1, &port, &[]), first].map(wait).iter().for_each(|node| node.assert_finished(2));
}

#[test]
fn a_node_with_another_secret_is_told_so_and_harms_nobody() {
    in_ranks(|| match env::var("FULMEN_JOB_SECRET").unwrap().as_str() {
        "another" => {
            let outcome = Job::start(JobSpec::new(2, 1).timeout(Duration::from_millis(300)));
            assert_mentions(outcome, &["cannot reach rank 0", "has another secret"]);
        }
        _ => assert_sums_ranks(&mut start(2, 1)),
    });
    let port = free_port();
    let first = node(0, &port, &[]);
    visit(&port);
    wait(node(1, &port, &[("FULMEN_JOB_SECRET", "another")])).assert_finished(1);
    [node(1, &port, &[]), first].map(wait).iter().for_each(|node| node.assert_finished(1));
}

#[test]
fn a_port_that_another_service_has_is_named() {
    in_ranks(|| {
        let outcome = Job::start(JobSpec::new(2, 1).timeout(Duration::from_millis(300)));
        assert_mentions(outcome, &[["is in use", "is not this version of Fulmen"][node_rank()]]);
    });
    let service = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = service.local_addr().unwrap().port().to_string();
    [0, 1].map(|number| wait(node(number, &port, &[]))).iter().for_each(|node| node.assert_finished(1));
    let mut heard = Vec::new();
    service.accept().unwrap().0.read_to_end(&mut heard).unwrap();
    assert_eq!(heard, b"");
}

#[test]
fn one_program_goes_through_several_jobs_on_one_port() {
    in_ranks(|| {
        for _ in 0..5 {
            let mut job = start(3, 1);
            assert_sums_ranks(&mut job);
            job.close().unwrap();
        }
    });
    run_nodes([1; 3]);
}

#[test]
fn nodes_that_differ_in_size_are_refused() {
    in_ranks(|| assert_mentions(Job::start(JobSpec::new(2 + node_rank(), 1)), &["size of 3", "size of 2"]));
    run_nodes([1; 2]);
}

fn dies_during_sums(victim: usize, cause: &str) {
    let mut job = start(2, 2);
    if job.group().rank() == victim {
        die_after(Duration::from_millis(100));
    }
    let mut values = vec![0.0; 4 << 20];
    assert_blames((0..100_000).try_for_each(|_| job.group().all_reduce(&mut values)), victim, cause);
}

#[test]
fn a_death_during_a_sum_is_named_with_its_signal() {
    in_ranks(|| dies_during_sums(3, "SIGKILL"));
    run_nodes([2, 1]);
}

#[test]
fn the_death_of_rank_0_is_named() {
    in_ranks(|| dies_during_sums(0, "killed or crashed"));
    run_nodes([1, 2]);
}

mod with_hosts {
    use super::*;

    /// Counts this host's established connections.
    fn connections() -> usize {
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        table.lines().filter(|line| line.split_whitespace().nth(3) == Some("01")).count()
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn each_of_64_ranks_has_three_connections() {
        in_ranks(|| {
            let mut job = start(64, 1);
            let group = job.group();
            let mut values = vec![group.rank() as f32; 100_000];
            group.all_reduce(&mut values).unwrap();
            assert!(values.iter().all(|&sum| sum == 2016.0));
            let gathered = group.all_gather_bytes(&[group.rank() as u8; 300]).unwrap();
            assert_eq!(gathered, Vec::from_iter((0..64).map(|rank| vec![rank; 300])));
            assert_eq!(connections(), if group.rank() == 0 { 3 + 64 } else { 3 });
            group.barrier().unwrap();
            job.close().unwrap();
        });
        outcome_of(&mut on_hosts(64)).assert_finished(64);
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn a_host_whose_own_name_is_loopback_is_reached() {
        in_ranks(|| assert_sums_ranks(&mut start(2, 2)));
        let script = r#"export MASTER_ADDR=node0 MASTER_PORT=29500
            echo 127.0.1.1 node0 >/run/own
            NODE_RANK=0 on-host 0 sh -c 'mount --bind /run/own /etc/hosts && exec "$@"' sh "$@" &
            NODE_RANK=1 on-host 1 "$@"; wait"#;
        outcome_of(&mut command(&[HOSTS, "2", "sh", "-c", script, "sh"])).assert_finished(4);
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn a_cut_link_ends_in_an_error_on_both_sides() {
        in_ranks(|| {
            let mut job = start(2, 1);
            assert_sums_ranks(&mut job);
            job.group().set_timeout(Duration::from_secs(1));
            if node_rank() == 1 {
                std::process::Command::new("ip")
                    .args(["link", "set", "eth0", "down"])
                    .spawn()
                    .unwrap()
                    .wait()
                    .unwrap();
            }
            let peer = 1 - node_rank();
            let error = job.group().all_reduce(&mut [0.0; 1000]).unwrap_err().to_string();
            assert!(error.contains(&format!("ranks [{peer}] did not reach all_reduce")), "{error}");
        });
        outcome_of(&mut on_hosts(2)).assert_finished(2);
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn a_node_that_fails_before_joining_ends_the_wait() {
        in_ranks(|| match env::var("FAILING").unwrap().parse().unwrap() {
            failing if failing == node_rank() => _ = share_failure("no such file"),
            failing => {
                assert_blames(Job::start(JobSpec::new(2, 1)), failing, "before joining the job: no such file")
            }
        });
        for failing in [0, 1] {
            outcome_of(on_hosts(2).env("FAILING", failing.to_string())).assert_finished(2);
        }
    }
}
