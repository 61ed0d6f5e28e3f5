//! Rounds over MPI.
//!
//! Only point-to-point messages are used. MPI's own reductions sum in an order of their choosing, and its
//! collectives can neither be cancelled nor say which rank is missing.

mod comm;
mod notice;
mod runtime;

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use self::{
    comm::{Comm, Tag, Transfer, back_off},
    notice::{NoticeReceiver, NoticeSender},
};
use crate::{
    Error, Result,
    exit::at_exit,
    stopwatch::Stopwatch,
    transport::{Failure, GRACE, Header, Outgoing, RankConfig, Stall, Transport, WaitLimit},
};

/// Enough to hide a network's latency.
const MAX_MESSAGE: usize = 1 << 20;
/// Bounds the buffers for each direction, however many peers there are.
const MAX_BUFFERS: usize = 64 << 20;

pub(crate) struct Mpi {
    comm: Comm,
    rank: usize,
    capacity: usize,
    /// In rank order, without this rank.
    peers: Vec<Peer>,
    notice_sender: Arc<NoticeSender>,
    /// The last round that was sent.
    posted: u64,
    has_failed: bool,
}

struct Peer {
    rank: usize,
    inbox: Transfer,
    outbox: Transfer,
    notice_receiver: NoticeReceiver,
}

impl Mpi {
    pub(crate) fn connect(config: RankConfig) -> Result<Self> {
        let comm = Comm::world(config.timeout)?;
        let (rank, size) = comm.rank_and_size();
        if (rank, size) != (config.rank, config.shape.size()) {
            return Err(Error::Start(format!(
                "the launcher made this process rank {} of {}, but MPI calls it rank {rank} of {size}; \
                 under SLURM, use `srun --mpi=pmix`",
                config.rank,
                config.shape.size(),
            )));
        }
        let capacity = (MAX_BUFFERS / size).min(MAX_MESSAGE).next_multiple_of(64);
        let peer = |rank| Peer {
            rank,
            inbox: Transfer::new(capacity),
            outbox: Transfer::new(capacity),
            notice_receiver: NoticeReceiver::new(comm, rank),
        };
        let peers = (0..size).filter(|&peer| peer != rank).map(peer).collect();

        let notice_sender = Arc::new(NoticeSender::new(comm));
        let at_end = Arc::downgrade(&notice_sender);
        at_exit(move || _ = at_end.upgrade().inspect(|notice_sender| notice_sender.send(None)));
        runtime::set_exit_wait(config.timeout);
        Ok(Self { comm, rank, capacity, peers, notice_sender, posted: 0, has_failed: false })
    }

    fn inbox(&self, peer: usize) -> &Transfer {
        &self.peers[peer - usize::from(peer > self.rank)].inbox
    }

    fn post(&mut self, header: Header, outgoing: Outgoing<'_>) {
        for peer in &mut self.peers {
            let payload = match outgoing {
                Outgoing::ToAll(bytes) => bytes,
                Outgoing::ToEach(bytes_for) => bytes_for(peer.rank),
            };
            peer.inbox.receive(self.comm, peer.rank, Tag::Round);
            peer.outbox.send(self.comm, peer.rank, Tag::Round, header, payload);
        }
        self.posted += 1;
    }

    fn check_notices(&mut self, round: u64, limit: WaitLimit) -> Result<(), Stall> {
        let stalls = self.peers.iter_mut().filter_map(|peer| peer.notice_receiver.stall(round));
        let mut relevant =
            stalls.filter(|stall| !matches!(stall, Stall::Left(rank) if !limit.depends_on(*rank)));
        relevant.next().map_or(Ok(()), Err)
    }

    /// The peers with which this round's messages are still under way.
    fn missing(&mut self) -> Result<Vec<usize>, Stall> {
        let mut missing = Vec::new();
        for peer in &mut self.peers {
            match peer.inbox.is_done().and_then(|received| Ok(peer.outbox.is_done()? && received)) {
                Ok(true) => {}
                Ok(false) => missing.push(peer.rank),
                Err(error) => {
                    return Err(Stall::Failed(Failure::new(
                        peer.rank,
                        &format!("it cannot be reached: {error}"),
                    )));
                }
            }
        }
        Ok(missing)
    }
}

impl Transport for Mpi {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn exchange(&mut self, header: Header, outgoing: Outgoing<'_>, limit: WaitLimit) -> Result<(), Stall> {
        let (round, mut stopwatch) = (self.notice_sender.rounds.load(SeqCst) + 1, Stopwatch::start());
        self.check_notices(round, limit)?;
        if self.posted < round {
            self.post(header, outgoing);
        }
        loop {
            let missing = self.missing()?;
            if missing.is_empty() {
                self.notice_sender.rounds.store(round, SeqCst);
                return Ok(());
            }
            self.check_notices(round, limit)?;
            if limit.remaining(stopwatch.elapsed()).is_zero() {
                return Err(Stall::Missing(missing));
            }
            back_off(stopwatch.elapsed());
        }
    }

    fn header(&self, peer: usize) -> Header {
        self.inbox(peer).message().0
    }

    fn payload(&self, peer: usize) -> &[u8] {
        self.inbox(peer).message().1
    }

    fn report(&mut self, failure: &Failure) {
        self.has_failed = true;
        runtime::set_exit_wait(GRACE);
        self.notice_sender.send(Some(failure));
    }

    fn close(&mut self, timeout: Duration) -> Result<()> {
        if !self.has_failed {
            runtime::set_exit_wait(timeout);
        }
        self.notice_sender.send(None);
        Ok(())
    }
}
