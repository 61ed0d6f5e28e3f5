//! A rank's last message to each peer, which says that it has left or that the job has failed.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use super::comm::{Comm, Tag, Transfer};
use crate::transport::{Failure, Stall};

/// A working link sends a small message at once, so a longer wait would only be for a broken one.
const SEND_WAIT: Duration = Duration::from_millis(5);

/// Sends this rank's notice, at most once. It is shared with the hook that runs at exit.
pub(super) struct NoticeSender {
    comm: Comm,
    /// The rounds that this rank has completed. A slower peer can still finish those after the notice.
    pub(super) rounds: AtomicU64,
    has_sent: AtomicBool,
}

impl NoticeSender {
    pub(super) fn new(comm: Comm) -> Self {
        Self { comm, rounds: AtomicU64::new(0), has_sent: AtomicBool::new(false) }
    }

    /// Announces `failure`, or with none an orderly departure.
    pub(super) fn send(&self, failure: Option<&Failure>) {
        if self.has_sent.swap(true, SeqCst) {
            return;
        }
        let cause = failure.map_or("", Failure::cause);
        let rank_and_len = failure.map_or(0, |failure| (failure.rank as u64 + 1) << 32 | cause.len() as u64);
        let (rank, size) = self.comm.rank_and_size();
        let send = |peer| {
            let mut transfer = Transfer::new(cause.len());
            transfer.send(
                self.comm,
                peer,
                Tag::Notice,
                [self.rounds.load(SeqCst), rank_and_len],
                cause.as_bytes(),
            );
            transfer
        };
        let mut pending: Vec<_> = (0..size).filter(|&peer| peer != rank).map(send).collect();
        let start = Instant::now();
        while !pending.is_empty() && start.elapsed() < SEND_WAIT {
            pending.retain_mut(|transfer| matches!(transfer.is_done(), Ok(false)));
        }
    }
}

/// Waits for one peer's notice, for the life of the job.
pub(super) struct NoticeReceiver {
    peer: usize,
    transfer: Transfer,
}

impl NoticeReceiver {
    pub(super) fn new(comm: Comm, peer: usize) -> Self {
        let mut transfer = Transfer::new(Failure::MAX_CAUSE);
        transfer.receive(comm, peer, Tag::Notice);
        Self { peer, transfer }
    }

    /// Why the peer will not complete `round`, if it has said so.
    pub(super) fn stall(&mut self, round: u64) -> Option<Stall> {
        if !self.transfer.is_done().ok()? {
            return None;
        }
        let ([completed, rank_and_len], cause) = self.transfer.message();
        let (failed_rank, len) = ((rank_and_len >> 32) as usize, rank_and_len as u32 as usize);
        (completed < round).then(|| match failed_rank.checked_sub(1) {
            Some(rank) => Stall::Failed(Failure::new(rank, &String::from_utf8_lossy(&cause[..len]))),
            None => Stall::Left(self.peer),
        })
    }
}
