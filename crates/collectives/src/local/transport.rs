//! Rounds through shared memory.
//!
//! A rank fills its mailbox, announces the round in its slot, and waits for all others to do the same. Two
//! mailboxes make that one wait enough: a rank overwrites round `n` only in round `n + 2`, after every peer has
//! announced round `n + 1` and so has finished reading.
#![allow(unsafe_code)]

use std::{hint, sync::Arc, thread, time::Duration};

use super::{segment::Segment, supervisor::Supervisor};
use crate::{
    Result,
    spawn::EXIT_STATUS_DELAY,
    stopwatch::{Stopwatch, TICK},
    transport::{Failure, Header, Outgoing, Stall, Transport, WaitLimit},
};

/// How long to spin. Ranks that run in step arrive within this time, and a system call would cost more.
const SPIN: Duration = Duration::from_micros(3);
/// How long to yield before sleeping. Yielding needs no wake-up, and frees the core for a late rank.
const YIELD: Duration = Duration::from_micros(200);

pub(crate) struct SharedMemory {
    segment: Arc<Segment>,
    supervisor: Supervisor,
    /// The last round that completed.
    round: u64,
    /// Which message of each peer's mailbox is for this rank.
    index: usize,
}

impl SharedMemory {
    pub(super) fn new(segment: Arc<Segment>, supervisor: Supervisor) -> Self {
        Self { segment, supervisor, round: 0, index: 0 }
    }

    fn post(&mut self, round: u64, header: Header, outgoing: Outgoing<'_>) {
        let (rank, state) = (self.segment.rank, self.segment.state());
        // SAFETY: the previous round is complete and this one not announced, so nobody reads this mailbox.
        let write = |index, bytes| unsafe { self.segment.write(round, index, bytes) };
        self.index = match outgoing {
            Outgoing::ToAll(bytes) => {
                write(0, bytes);
                0
            }
            Outgoing::ToEach(bytes_for) => {
                (0..state.ranks()).filter(|&peer| peer != rank).for_each(|peer| write(peer, bytes_for(peer)));
                rank
            }
        };
        state.arrive(round, header);
    }

    fn await_peers(&self, round: u64, limit: WaitLimit) -> Result<(), Stall> {
        let (state, mut stopwatch) = (self.segment.state(), Stopwatch::start());
        let longest_sleep = if limit == WaitLimit::Parked { Duration::MAX } else { TICK };
        while !state.is_complete(round) {
            match stopwatch.elapsed() {
                waited if waited < SPIN => hint::spin_loop(),
                waited if waited < YIELD => thread::yield_now(),
                waited => {
                    let (wake_count, remaining) = (state.wake_count(), limit.remaining(waited));
                    match self.stall(round, limit, remaining) {
                        // A complete round stands, even if a rank has failed or left since.
                        Some(stall) if !state.is_complete(round) => return Err(stall),
                        _ => state.sleep(wake_count, round, remaining.min(longest_sleep)),
                    }
                }
            }
        }
        Ok(())
    }

    fn stall(&self, round: u64, limit: WaitLimit, remaining: Duration) -> Option<Stall> {
        let state = self.segment.state();
        let is_missing = |rank| !state.has_reached(rank, round);
        let gone = (0..state.ranks())
            .find(|&rank| limit.depends_on(rank) && state.has_left(rank) && is_missing(rank));
        if gone.is_some() && limit == WaitLimit::Parked {
            return gone.map(Stall::Left);
        }
        if gone.is_some() && !state.has_failed() {
            // The rank may be exiting, and its exit status would give a better cause.
            state.sleep(state.wake_count(), round, EXIT_STATUS_DELAY);
        }
        state.failure().map(Stall::Failed).or(gone.map(Stall::Left)).or_else(|| {
            let missing: Vec<_> = (0..state.ranks()).filter(|&rank| is_missing(rank)).collect();
            (remaining.is_zero() && !missing.is_empty()).then_some(Stall::Missing(missing))
        })
    }
}

impl Transport for SharedMemory {
    fn capacity(&self) -> usize {
        self.segment.capacity()
    }

    fn exchange(&mut self, header: Header, outgoing: Outgoing<'_>, limit: WaitLimit) -> Result<(), Stall> {
        let (round, state) = (self.round + 1, self.segment.state());
        // This rank has already posted the round if it was parked when rank 0 left.
        if (state.has_failed() || state.has_reached(self.segment.rank, round))
            && let Some(stall) = self.stall(round, limit, Duration::MAX)
        {
            return Err(stall);
        }
        self.post(round, header, outgoing);
        self.await_peers(round, limit)?;
        self.round = round;
        Ok(())
    }

    fn header(&self, peer: usize) -> Header {
        self.segment.state().header(peer, self.round)
    }

    fn payload(&self, peer: usize) -> &[u8] {
        // SAFETY: the peer reuses this mailbox only after this rank's next `exchange`, which ends the borrow.
        unsafe { self.segment.read(peer, self.round, self.index) }
    }

    fn report(&mut self, failure: &Failure) {
        self.segment.state().report(failure);
    }

    fn close(&mut self, timeout: Duration) -> Result<()> {
        let state = self.segment.state();
        state.mark_left(self.segment.rank);
        self.supervisor.finish(timeout);
        state.failure().map_or(Ok(()), |failure| Err(failure.into()))
    }
}
