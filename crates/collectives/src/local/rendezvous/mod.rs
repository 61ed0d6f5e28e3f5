//! How the ranks on one host find rank 0 and get the shared memory.
//!
//! The socket is in Linux's abstract namespace, so it leaves no file behind. Anyone can see its name, which is
//! therefore only a hash of the job's secret, and both ends check that the other belongs to the same user.

mod early_failure;
#[cfg(test)]
mod fuzz;

use std::{
    collections::VecDeque,
    io::{IoSlice, IoSliceMut},
    mem::{self, MaybeUninit},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    thread,
    time::Duration,
};

use rustix::{
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt::socket_peercred,
    },
    process::geteuid,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(crate) use self::early_failure::report_early_failure;
use self::early_failure::{EarlyFailure, FAILED};
use super::state::SharedState;
use crate::{
    Error, Result,
    cluster::Hosts,
    error::Attempt,
    shape::Shape,
    stopwatch::Stopwatch,
    transport::{Failure, GLOO_ADVICE, RankConfig},
};

const RETRY: Duration = Duration::from_millis(2);
/// Holds a failure's cause, even if JSON escapes each of its bytes.
const MAX_PACKET: usize = 1024 + 6 * Failure::MAX_CAUSE;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// How many connections besides the ranks' may stay silent before the oldest is dropped.
const MAX_SILENT: usize = 64;

/// How long rank 0 waits for a node that may be on another host, and so unable to reach this socket.
const REMOTE_NODE_WAIT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Hello {
    proof: String,
    rank: usize,
    shape: Shape,
    spawned: bool,
}

/// A connection that carries nothing more, and closes when the process at its other end is gone.
pub(super) struct Link {
    pub(super) socket: OwnedFd,
    pub(super) rank: usize,
    /// Whether the peer is another rank's child, so that its exit status will be known.
    pub(super) spawned: bool,
}

/// Rank 0's side. It never blocks, so no client can delay another.
pub(super) struct Listener {
    /// Closed once all ranks have joined.
    socket: Option<OwnedFd>,
    /// Connections that have sent nothing yet.
    pending: VecDeque<OwnedFd>,
    memory: OwnedFd,
    proof: String,
    shape: Shape,
    joined: Vec<bool>,
    /// Runs while nodes that may be on other hosts are awaited.
    remote_wait: Option<Stopwatch>,
}

impl Listener {
    pub(super) fn bind(secret: &str, shape: Shape, hosts: Hosts, memory: OwnedFd) -> Result<Self> {
        Ok(Self {
            socket: Some(listen(secret)?),
            pending: VecDeque::new(),
            memory,
            proof: digest("proof", secret),
            shape,
            joined: (0..shape.size()).map(|rank| rank == 0).collect(),
            remote_wait: (hosts == Hosts::Unknown).then(Stopwatch::start),
        })
    }

    pub(super) fn is_open(&self) -> bool {
        self.socket.is_some()
    }

    /// The sockets whose readiness calls for [`accept`](Self::accept).
    pub(super) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.socket.iter().chain(&self.pending).map(AsFd::as_fd)
    }

    /// Accepts the clients that have sent a valid [`Hello`], and drops those that have sent anything else.
    pub(super) fn accept(&mut self, state: SharedState<'_>) -> Vec<Link> {
        if let Some(listener) = &self.socket {
            match net::accept_with(listener, FLAGS) {
                Ok(client) if is_same_user(&client) => self.pending.push_back(client),
                Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
                Err(error) => {
                    state.report(&Failure::new(0, &format!("it cannot accept more ranks: {error}")));
                    self.socket = None;
                }
            }
        }
        let mut links = Vec::new();
        for client in mem::take(&mut self.pending) {
            let mut packet = [0; MAX_PACKET];
            match net::recv(&client, &mut packet, RecvFlags::empty()) {
                Ok((len, _)) => links.extend(self.answer(client, &packet[..len], state)),
                Err(Errno::AGAIN | Errno::INTR) => self.pending.push_back(client),
                Err(_) => {}
            }
        }
        if self.pending.len() > self.joined.len() + MAX_SILENT {
            self.pending.pop_front();
        }
        self.give_up_on_other_hosts(state);
        links
    }

    fn answer(&mut self, socket: OwnedFd, packet: &[u8], state: SharedState<'_>) -> Option<Link> {
        if let Some(report) = EarlyFailure::read(packet, &self.proof) {
            let failure = report.failure(self.shape);
            // A stray process must not fail the job in the name of a rank that is in it.
            if self.joined.get(failure.rank) == Some(&false) {
                state.report(&failure);
                early_failure::acknowledge(&socket);
            }
            return None;
        }
        let Hello { rank, shape, spawned, .. } =
            serde_json::from_slice(packet).ok().filter(|hello: &Hello| hello.proof == self.proof)?;
        if shape != self.shape {
            let difference = format!("rank {rank} asks for {shape}, but rank 0 for {}", self.shape);
            state.report(&Failure::new(rank, &difference));
            reply(&socket, &difference, &[]);
            return None;
        }
        if mem::replace(self.joined.get_mut(rank)?, true) {
            reply(&socket, &already_taken(rank), &[]);
            return None;
        }
        if self.joined.iter().all(|&joined| joined) {
            // Close before the last reply, or a rank that goes on to its next job could connect to this one.
            self.socket = None;
        }
        reply(&socket, "welcome", &[self.memory.as_fd()]);
        Some(Link { socket, rank, spawned })
    }

    fn give_up_on_other_hosts(&mut self, state: SharedState<'_>) {
        if self.remote_wait.take_if(|stopwatch| stopwatch.elapsed() >= REMOTE_NODE_WAIT).is_some()
            && let Some(node) =
                self.joined.chunks(self.shape.per_node).position(|ranks| !ranks.contains(&true))
        {
            let cause = format!(
                "its node {node} has not appeared on this host within {REMOTE_NODE_WAIT:?}. If it is only slow, \
                 set MASTER_ADDR=localhost or FULMEN_TRANSPORT=shm. If it is on another host, {GLOO_ADVICE}"
            );
            state.report(&Failure::new(node * self.shape.per_node, &cause));
        }
    }
}

/// Every other rank's side: returns its link to rank 0, and the shared memory.
pub(super) fn connect(secret: &str, config: RankConfig, spawned: bool) -> Result<(Link, OwnedFd)> {
    let (socket, address, mut stopwatch) = (socket()?, address(secret)?, Stopwatch::start());
    let mut pause = || {
        thread::sleep(RETRY);
        let timeout = config.timeout;
        let late = || Error::Timeout { collective: "Job::start".to_owned(), missing: vec![0], timeout };
        (stopwatch.elapsed() < timeout).then_some(()).ok_or_else(late)
    };
    loop {
        match net::connect(&socket, &address) {
            // Rank 0 listens before any rank is spawned, so a refusal means that it has stopped.
            Err(Errno::CONNREFUSED) if spawned => return Err(ended_early()),
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => pause()?,
            connected => break connected.attempting("connect to rank 0")?,
        }
    }
    if !is_same_user(&socket) {
        return Err(Error::Start("another user holds this job's socket; set FULMEN_JOB_SECRET".to_owned()));
    }
    let hello = Hello { proof: digest("proof", secret), rank: config.rank, shape: config.shape, spawned };
    let hello = serde_json::to_vec(&hello).attempting("encode a greeting")?;
    net::send(&socket, &hello, SendFlags::NOSIGNAL).map_err(|_| ended_early())?;
    loop {
        match receive_reply(&socket) {
            Ok((_, Some(memory))) => return Ok((Link { socket, rank: 0, spawned: false }, memory)),
            Ok((refusal, None)) if !refusal.is_empty() => {
                return Err(match refusal.strip_prefix(FAILED) {
                    Some(cause) => Failure::new(0, cause).into(),
                    None => Error::Start(refusal),
                });
            }
            Err(Errno::AGAIN | Errno::INTR) => pause()?,
            _ => return Err(ended_early()),
        }
    }
}

/// Only an accepted rank gets `memory`. A failure to send is ignored, since the closed link reveals it.
fn reply(socket: &OwnedFd, text: &str, memory: &[BorrowedFd<'_>]) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(memory));
    _ = net::sendmsg(socket, &[IoSlice::new(text.as_bytes())], &mut control, SendFlags::NOSIGNAL);
}

fn receive_reply(socket: &OwnedFd) -> Result<(String, Option<OwnedFd>), Errno> {
    let mut text = [0; MAX_PACKET];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let len =
        net::recvmsg(socket, &mut [IoSliceMut::new(&mut text)], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let memory = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((String::from_utf8_lossy(&text[..len]).into_owned(), memory))
}

/// Packets arrive whole or not at all, so there are no half-read greetings to keep.
fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).attempting("create a socket")
}

fn listen(secret: &str) -> Result<OwnedFd> {
    let listener = socket()?;
    match net::bind(&listener, &address(secret)?) {
        Err(Errno::ADDRINUSE) => return Err(Error::Start(already_taken(0))),
        bound => bound.and_then(|()| net::listen(&listener, 1024)).attempting("listen for ranks")?,
    }
    Ok(listener)
}

fn address(secret: &str) -> Result<SocketAddrUnix> {
    let name = format!("fulmen-{}", digest("address", secret));
    SocketAddrUnix::new_abstract_name(name.as_bytes()).attempting("name the job's socket")
}

fn digest(purpose: &str, secret: &str) -> String {
    let hash = Sha256::digest(format!("{purpose}/{}/{secret}", geteuid().as_raw()));
    hash[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_same_user(socket: &OwnedFd) -> bool {
    socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
}

fn already_taken(rank: usize) -> String {
    format!(
        "another process is already rank {rank}; give each job its own MASTER_PORT, and each node its own rank"
    )
}

fn ended_early() -> Error {
    Failure::new(0, "it ended the job before this rank had joined").into()
}
