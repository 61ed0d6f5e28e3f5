//! Rounds through shared memory.
//!
//! A rank fills its mailbox, announces the round on the board, and waits for all others to do the same. Two
//! mailboxes make that one wait enough: a rank overwrites round `n` only in round `n + 2`, after every peer has
//! announced round `n + 1` and so has finished reading.
#![allow(unsafe_code)]

use std::{hint, sync::Arc, thread, time::Duration};

use super::{
    segment::Segment,
    supervisor::{EXIT_STATUS_DELAY, Supervisor},
};
use crate::{
    Result,
    stopwatch::{Stopwatch, TICK},
    transport::{Failure, Header, Outgoing, Patience, Stall, Transport},
};

/// Ranks in step arrive within this of each other, which is less than a system call is worth.
const SPIN: Duration = Duration::from_micros(3);
/// Until then, yielding avoids the cost of a wake-up, and hands the core over if a late rank needs it.
const YIELD: Duration = Duration::from_micros(200);

pub(crate) struct SharedMemory {
    segment: Arc<Segment>,
    supervisor: Supervisor,
    /// The last round that completed.
    round: u64,
    /// The slot of each peer's mailbox that holds its message for this rank.
    slot: usize,
}

impl SharedMemory {
    pub(super) fn new(segment: Arc<Segment>, supervisor: Supervisor) -> Self {
        Self { segment, supervisor, round: 0, slot: 0 }
    }

    fn post(&mut self, round: u64, header: Header, outgoing: Outgoing<'_>) {
        let (rank, board) = (self.segment.rank, self.segment.board());
        // SAFETY: the previous round is complete and this one not announced, so nobody reads this mailbox.
        let write = |slot, bytes| unsafe { self.segment.write(round, slot, bytes) };
        self.slot = match outgoing {
            Outgoing::ToAll(bytes) => {
                write(0, bytes);
                0
            }
            Outgoing::ToEach(bytes_for) => {
                (0..board.ranks()).filter(|&peer| peer != rank).for_each(|peer| write(peer, bytes_for(peer)));
                rank
            }
        };
        board.arrive(round, header);
    }

    fn await_peers(&self, round: u64, patience: Patience) -> Result<(), Stall> {
        let (board, mut stopwatch) = (self.segment.board(), Stopwatch::start());
        let longest_sleep = if patience == Patience::Parked { Duration::MAX } else { TICK };
        while !board.is_complete(round) {
            match stopwatch.elapsed() {
                waited if waited < SPIN => hint::spin_loop(),
                waited if waited < YIELD => thread::yield_now(),
                waited => {
                    let (rings, remaining) = (board.rings(), patience.remaining(waited));
                    match self.stall(round, patience, remaining) {
                        // A rank that fails or leaves after this round has not spoiled it.
                        Some(stall) if !board.is_complete(round) => return Err(stall),
                        _ => board.sleep(rings, round, remaining.min(longest_sleep)),
                    }
                }
            }
        }
        Ok(())
    }

    fn stall(&self, round: u64, patience: Patience, remaining: Duration) -> Option<Stall> {
        let board = self.segment.board();
        let is_missing = |rank| !board.has_reached(rank, round);
        let gone = (0..board.ranks())
            .find(|&rank| patience.depends_on(rank) && board.has_left(rank) && is_missing(rank));
        if gone.is_some() && patience == Patience::Parked {
            return gone.map(Stall::Left);
        }
        if gone.is_some() && !board.has_failed() {
            // It may be on its way out with an exit status that says more.
            board.sleep(board.rings(), round, EXIT_STATUS_DELAY);
        }
        board.failure().map(Stall::Failed).or(gone.map(Stall::Left)).or_else(|| {
            let missing: Vec<_> = (0..board.ranks()).filter(|&rank| is_missing(rank)).collect();
            (remaining.is_zero() && !missing.is_empty()).then_some(Stall::Missing(missing))
        })
    }
}

impl Transport for SharedMemory {
    fn capacity(&self) -> usize {
        self.segment.capacity()
    }

    fn exchange(&mut self, header: Header, outgoing: Outgoing<'_>, patience: Patience) -> Result<(), Stall> {
        let (round, board) = (self.round + 1, self.segment.board());
        // A parked rank comes here again if it goes on after rank 0 has left.
        if (board.has_failed() || board.has_reached(self.segment.rank, round))
            && let Some(stall) = self.stall(round, patience, Duration::MAX)
        {
            return Err(stall);
        }
        self.post(round, header, outgoing);
        self.await_peers(round, patience)?;
        self.round = round;
        Ok(())
    }

    fn header(&self, peer: usize) -> Header {
        self.segment.board().header(peer, self.round)
    }

    fn payload(&self, peer: usize) -> &[u8] {
        // SAFETY: the peer reuses this mailbox only after this rank's next `exchange`, which ends the borrow.
        unsafe { self.segment.read(peer, self.round, self.slot) }
    }

    fn report(&mut self, failure: &Failure) {
        self.segment.board().report(failure);
    }

    fn close(&mut self, timeout: Duration) -> Result<()> {
        let board = self.segment.board();
        board.mark_left(self.segment.rank);
        self.supervisor.finish(timeout);
        board.failure().map_or(Ok(()), |failure| Err(failure.into()))
    }
}
