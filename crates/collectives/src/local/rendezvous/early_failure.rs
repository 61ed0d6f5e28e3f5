//! How a process that fails before it has joined reports that, through the rendezvous socket.
//!
//! The host's first rank listens on the socket briefly, so that waiting ranks give up, and ranks with the same
//! failure need not print it again. Any other rank connects to the socket and sends its cause.

use std::{os::fd::OwnedFd, thread};

use rustix::{
    io::Errno,
    net::{self, RecvFlags, SendFlags},
};
use serde::{Deserialize, Serialize};

use super::{
    FLAGS, Hello, MAX_PACKET, RETRY, address, digest, is_same_user, listen, receive_reply, reply, socket,
};
use crate::{
    Cluster, Launcher, cluster::Hosts, shape::Shape, spawn::EARLY_FAILURE_WAIT, stopwatch::Stopwatch,
    transport::Failure,
};

/// Precedes rank 0's cause, in its reply to a rank that came to join.
pub(super) const FAILED: &str = "failed: ";
const ACKNOWLEDGED: &str = "heard";

#[derive(Serialize, Deserialize)]
pub(super) struct EarlyFailure {
    proof: String,
    node: usize,
    /// Unknown where a launcher starts nodes and leaves their size to the program.
    rank: Option<usize>,
    cause: String,
}

impl EarlyFailure {
    pub(super) fn read(packet: &[u8], proof: &str) -> Option<Self> {
        serde_json::from_slice(packet).ok().filter(|report: &Self| report.proof == proof)
    }

    pub(super) fn failure(&self, shape: Shape) -> Failure {
        Failure::new(self.rank.unwrap_or(self.node.saturating_mul(shape.per_node)), &self.cause)
    }
}

/// Promises the client that this process will print the job's failure.
pub(super) fn acknowledge(client: &OwnedFd) {
    reply(client, ACKNOWLEDGED, &[]);
}

/// Returns whether another process has promised to print the job's failure.
pub(crate) fn report_early_failure(cluster: &Cluster, cause: &str) -> bool {
    let own = EarlyFailure {
        proof: digest("proof", &cluster.secret),
        node: cluster.node_rank(),
        rank: cluster.rank(),
        cause: Failure::new(0, &format!("before joining the job: {cause}")).cause().to_owned(),
    };
    // A launch by hand does not say how many nodes there are, so there may always be another.
    let nodes = cluster.nodes().unwrap_or(usize::MAX);
    let per_node = cluster.local_size().filter(|_| !cluster.launcher().starts_nodes()).unwrap_or(1);
    let shape = Shape { nodes, per_node };
    let (is_first_on_host, processes_on_host) = match cluster.hosts(shape) {
        Hosts::Several => (cluster.local_rank() == 0, per_node),
        Hosts::One | Hosts::Unknown => (cluster.is_first(), shape.size()),
    };
    if is_first_on_host {
        reject_peers(&cluster.secret, &own, processes_on_host - 1);
        return false;
    }
    send_report(cluster, &own).is_some_and(|answer| answer == ACKNOWLEDGED)
}

fn send_report(cluster: &Cluster, own: &EarlyFailure) -> Option<String> {
    let (socket, address) = (socket().ok()?, address(&cluster.secret).ok()?);
    let mut stopwatch = Stopwatch::start();
    while let Err(error) = net::connect(&socket, &address) {
        // Rank 0 listens before any rank is spawned, so a refusal means that it has stopped.
        if error == Errno::CONNREFUSED && cluster.launcher() == Launcher::Fulmen {
            return None;
        }
        pause(&mut stopwatch)?;
    }
    if !is_same_user(&socket) {
        return None;
    }
    net::send(&socket, &serde_json::to_vec(own).ok()?, SendFlags::NOSIGNAL).ok()?;
    let mut stopwatch = Stopwatch::start();
    loop {
        match receive_reply(&socket) {
            Err(Errno::AGAIN | Errno::INTR) => pause(&mut stopwatch)?,
            received => return received.ok().map(|(answer, _)| answer),
        }
    }
}

fn reject_peers(secret: &str, own: &EarlyFailure, mut expected: usize) {
    let Ok(listener) = listen(secret) else { return };
    let (mut pending, mut stopwatch) = (Vec::new(), Stopwatch::start());
    while expected > 0 && pause(&mut stopwatch).is_some() {
        pending.extend(net::accept_with(&listener, FLAGS).ok().filter(is_same_user));
        pending.retain(|client| {
            let mut packet = [0; MAX_PACKET];
            let received = net::recv(client, &mut packet, RecvFlags::empty());
            if received.is_ok_and(|(len, _)| answer(client, &packet[..len], own)) {
                expected = expected.saturating_sub(1);
            }
            matches!(received, Err(Errno::AGAIN | Errno::INTR))
        });
    }
}

/// Returns whether the client belongs to the job.
fn answer(client: &OwnedFd, packet: &[u8], own: &EarlyFailure) -> bool {
    if let Some(theirs) = EarlyFailure::read(packet, &own.proof) {
        if theirs.cause == own.cause {
            acknowledge(client);
        }
        return true;
    }
    let is_rank = serde_json::from_slice(packet).is_ok_and(|hello: Hello| hello.proof == own.proof);
    if is_rank {
        reply(client, &format!("{FAILED}{}", own.cause), &[]);
    }
    is_rank
}

/// `None` once the wait is over.
fn pause(stopwatch: &mut Stopwatch) -> Option<()> {
    thread::sleep(RETRY);
    (stopwatch.elapsed() < EARLY_FAILURE_WAIT).then_some(())
}

#[cfg(test)]
mod tests {
    use std::process;

    use rustix::net::{AddressFamily, SocketType};

    use super::*;
    use crate::local::{rendezvous::Listener, segment::Segment};

    #[test]
    fn only_an_absent_rank_of_this_job_can_fail_it() {
        let (shape, secret) = (Shape { nodes: 2, per_node: 2 }, format!("early failure {}", process::id()));
        let (segment, memory) = Segment::create(0, shape.size()).unwrap();
        let mut listener = Listener::bind(&secret, shape, Hosts::One, memory).unwrap();
        listener.joined[1] = true;
        let cause = "\u{1}".repeat(Failure::MAX_CAUSE);
        for (secret, rank, is_acknowledged) in [
            ("another", Some(3), false),
            (&secret, Some(1), false),
            (&secret, Some(4), false),
            (&secret, None, true),
        ] {
            let report = EarlyFailure { proof: digest("proof", secret), node: 1, rank, cause: cause.clone() };
            let packet = serde_json::to_vec(&report).unwrap();
            let (ours, theirs) =
                net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).unwrap();
            net::send(&theirs, &packet, SendFlags::empty()).unwrap();
            listener.pending.push_back(ours);
            assert!(listener.accept(segment.state()).is_empty());
            assert_eq!(receive_reply(&theirs).unwrap().0 == ACKNOWLEDGED, is_acknowledged, "{rank:?}");
            assert_eq!(segment.state().has_failed(), is_acknowledged, "{rank:?}");
        }
        let failure = segment.state().failure().unwrap();
        assert_eq!((failure.rank, failure.cause()), (2, cause.as_str()));
    }
}
