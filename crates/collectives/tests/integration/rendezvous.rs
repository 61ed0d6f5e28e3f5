//! Ranks that were started separately, and visitors that are not ranks.

use std::{
    env, fs,
    os::{fd::OwnedFd, unix::process::parent_id},
    process::{self, Child},
    thread,
    time::Duration,
};

use fulmen_collectives::{Cluster, Job, JobSpec};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};

use crate::harness::{
    assert_blames, assert_mentions, assert_sums_ranks, command, die, future_rank, in_ranks, outcome_of, run,
    start, wait,
};

/// Starts one process of a job whose secret is unique to the current test.
pub(crate) fn launch(vars: &[(&str, &str)]) -> Child {
    let secret = format!("{} {:?}", process::id(), thread::current().name());
    let mut command = command(&[]);
    command.envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "29500"), ("FULMEN_JOB_SECRET", &secret)]);
    command.envs(vars.iter().copied()).spawn().unwrap()
}

fn launch_two_nodes() -> [Child; 2] {
    ["0", "1"].map(|node| launch(&[("NODE_RANK", node)]))
}

fn node_rank() -> usize {
    Cluster::detect().unwrap().unwrap().node_rank()
}

#[test]
fn nodes_started_one_by_one_on_this_host_form_a_job() {
    in_ranks(|| {
        let mut job = start(2, 2);
        assert_eq!(job.group().node_rank().to_string(), env::var("NODE_RANK").unwrap());
        assert_sums_ranks(&mut job);
        job.close().unwrap();
    });
    launch_two_nodes().map(wait).iter().for_each(|node| node.assert_finished(2));
}

#[test]
fn kubeflow_pods_spawn_their_local_ranks() {
    in_ranks(|| assert_sums_ranks(&mut start(2, 2)));
    let pod = |rank| {
        launch(&[("RANK", rank), ("WORLD_SIZE", "4"), ("PET_NNODES", "2"), ("PET_NPROC_PER_NODE", "2")])
    };
    ["0", "1"].map(pod).map(wait).iter().for_each(|pod| pod.assert_finished(2));
}

#[test]
fn a_death_on_another_node_is_named_with_its_signal() {
    in_ranks(|| {
        let mut job = start(2, 2);
        if job.group().rank() == 3 {
            die();
        }
        assert_blames(job.group().barrier(), 3, "SIGKILL");
    });
    let [first, second] = launch_two_nodes().map(wait);
    first.assert_finished(2);
    second.assert_finished(1);
}

#[test]
fn nodes_that_ask_for_different_world_sizes_are_refused() {
    in_ranks(|| assert_mentions(Job::start(JobSpec::new(2 + node_rank(), 1)), &["size of 3", "size of 2"]));
    launch_two_nodes().map(wait).iter().for_each(|node| node.assert_finished(1));
}

#[test]
fn nodes_with_different_secrets_never_meet() {
    in_ranks(|| {
        let absent = format!("ranks [{}] did not reach Job::start", 1 - node_rank());
        assert_mentions(Job::start(JobSpec::new(2, 1).timeout(Duration::from_millis(500))), &[&absent]);
    });
    let stranger = launch(&[("NODE_RANK", "1"), ("FULMEN_JOB_SECRET", "another")]);
    [launch(&[("NODE_RANK", "0")]), stranger].map(wait).iter().for_each(|node| node.assert_finished(1));
}

#[test]
fn a_launch_of_another_size_is_refused_with_the_fix() {
    in_ranks(|| {
        let words =
            ["torchrun started a world size of 4", "asks for a world size of 2", "--nproc-per-node 2"];
        assert_mentions(Job::start(JobSpec::new(1, 2)), &words);
    });
    wait(launch(&[("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "4"), ("LOCAL_WORLD_SIZE", "4")]))
        .assert_finished(1);
}

#[cfg(not(feature = "gloo"))]
#[test]
fn several_hosts_without_an_engine_are_refused_with_the_fix() {
    in_ranks(|| {
        assert_mentions(Job::start(JobSpec::new(2, 1)), &["several hosts", "`gloo`", "`mpi`", "mpirun"])
    });
    // An address that is reserved for documentation, and so is not this host's. Nothing is sent to it.
    wait(launch(&[("NODE_RANK", "1"), ("MASTER_ADDR", "203.0.113.1")])).assert_finished(1);
}

#[test]
fn an_unknown_transport_is_refused() {
    in_ranks(|| assert_mentions(Job::start(JobSpec::new(1, 2)), &["FULMEN_TRANSPORT=\"udp\"", "shm or mpi"]));
    outcome_of(command(&[]).env("FULMEN_TRANSPORT", "udp")).assert_finished(1);
}

/// Connects to the socket on which this process's parent, rank 0, listens.
fn visit_parent() -> OwnedFd {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", parent_id())).unwrap();
    let held: Vec<_> = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect();
    let sockets = fs::read_to_string("/proc/net/unix").unwrap();
    let name = sockets.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [.., inode, name] if held.contains(&format!("socket:[{inode}]").into()) => name.strip_prefix('@'),
        _ => None,
    });
    let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.unwrap().as_bytes()).unwrap()).unwrap();
    socket
}

#[test]
fn stray_and_garbled_connections_are_dropped_without_harm() {
    run(|| {
        let mut silent = Vec::new();
        if future_rank() == 1 {
            silent.extend((0..100).map(|_| visit_parent()));
            drop(visit_parent());
            let wrong_secret = br#"{"proof":"0","rank":1,"shape":{"nodes":1,"per_node":2},"spawned":true}"#;
            for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 5000], wrong_secret] {
                let visitor = visit_parent();
                net::send(&visitor, garbage, SendFlags::empty()).unwrap();
                assert_eq!(net::recv(&visitor, &mut [0; 64], RecvFlags::empty()).unwrap().0, 0, "no answer");
            }
        }
        let mut job = start(1, 2);
        assert_sums_ranks(&mut job);
        job.close().unwrap();
    })
    .assert_finished(2);
}
