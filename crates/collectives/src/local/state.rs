//! What ranks tell each other through shared memory: how far they are, who has left, and what went wrong.
//!
//! There are no locks between processes, since a rank can be killed at any instruction.

use std::{
    sync::{
        Mutex, PoisonError,
        atomic::{
            AtomicU8, AtomicU32, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

use rustix::thread::futex::{self, Flags, Timespec};

use crate::transport::{Failure, Header};

/// The part of the state that all ranks write. It starts as zeroes, as does each [`RankSlot`].
#[repr(C, align(128))]
pub(super) struct Common {
    /// Counts the wake-ups. Waiting ranks sleep on it.
    futex: AtomicU32,
    sleepers: AtomicU32,
    /// One more than the rank whose slot holds the job's first failure, or 0 if there is none.
    first_reporter: AtomicU32,
}

/// One rank's part of the state, on cache lines of its own.
#[repr(C, align(128))]
pub(super) struct RankSlot {
    /// The last round whose messages are in this rank's mailbox. Rounds count from 1.
    round: AtomicU64,
    headers: [[AtomicU64; 2]; 2],
    has_left: AtomicU32,
    failed_rank: AtomicU32,
    cause_len: AtomicU32,
    cause: [AtomicU8; Failure::MAX_CAUSE],
}

/// One rank's view of the state of all ranks.
#[derive(Clone, Copy)]
pub(super) struct SharedState<'a> {
    common: &'a Common,
    slots: &'a [RankSlot],
    rank: usize,
}

impl<'a> SharedState<'a> {
    pub(super) fn new(common: &'a Common, slots: &'a [RankSlot], rank: usize) -> Self {
        Self { common, slots, rank }
    }

    pub(super) fn ranks(self) -> usize {
        self.slots.len()
    }

    /// Announces that this rank's mailbox for `round` is filled. The last rank to do so wakes the others.
    pub(super) fn arrive(self, round: u64, header: Header) {
        let slot = &self.slots[self.rank];
        slot.headers[round as usize % 2]
            .iter()
            .zip(header)
            .for_each(|(word, value)| word.store(value, Relaxed));
        slot.round.store(round, SeqCst);
        if self.common.sleepers.load(SeqCst) > 0 && self.is_complete(round) {
            self.wake_all();
        }
    }

    pub(super) fn header(self, rank: usize, round: u64) -> Header {
        self.slots[rank].headers[round as usize % 2].each_ref().map(|word| word.load(Relaxed))
    }

    pub(super) fn has_reached(self, rank: usize, round: u64) -> bool {
        self.slots[rank].round.load(SeqCst) >= round
    }

    pub(super) fn is_complete(self, round: u64) -> bool {
        (0..self.ranks()).all(|rank| self.has_reached(rank, round))
    }

    /// Records that `rank` has left in good order, unless the job has already failed.
    pub(super) fn mark_left(self, rank: usize) {
        if !self.has_failed() {
            self.slots[rank].has_left.store(1, SeqCst);
            self.wake_all();
        }
    }

    pub(super) fn has_left(self, rank: usize) -> bool {
        self.slots[rank].has_left.load(SeqCst) != 0
    }

    /// Records `failure`, unless it is not the first.
    pub(super) fn report(self, failure: &Failure) {
        // A rank and its supervisor write to the same slot.
        static LOCK: Mutex<()> = Mutex::new(());
        let _guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        if self.has_failed() {
            return;
        }
        let (slot, cause) = (&self.slots[self.rank], failure.cause());
        slot.failed_rank.store(failure.rank as u32, Relaxed);
        slot.cause_len.store(cause.len() as u32, Relaxed);
        slot.cause.iter().zip(cause.bytes()).for_each(|(cell, byte)| cell.store(byte, Relaxed));
        _ = self.common.first_reporter.compare_exchange(0, self.rank as u32 + 1, SeqCst, SeqCst);
        self.wake_all();
    }

    pub(super) fn has_failed(self) -> bool {
        self.common.first_reporter.load(SeqCst) != 0
    }

    pub(super) fn failure(self) -> Option<Failure> {
        let slot = &self.slots[self.common.first_reporter.load(SeqCst).checked_sub(1)? as usize];
        let cells = slot.cause.iter().take(slot.cause_len.load(Relaxed) as usize);
        let cause: Vec<u8> = cells.map(|cell| cell.load(Relaxed)).collect();
        Some(Failure::new(slot.failed_rank.load(Relaxed) as usize, &String::from_utf8_lossy(&cause)))
    }

    /// Read this before checking the state, and pass it to [`sleep`](Self::sleep), so that no wake-up is lost.
    pub(super) fn wake_count(self) -> u32 {
        self.common.futex.load(SeqCst)
    }

    /// Sleeps until `round` is complete, a rank wakes the others or `limit` passes. May return early.
    pub(super) fn sleep(self, wake_count: u32, round: u64, limit: Duration) {
        self.common.sleepers.fetch_add(1, SeqCst);
        // The last rank to arrive wakes the others only if `sleepers` is above 0, so check again after raising it.
        if !self.is_complete(round) {
            // Whatever ends the wait, a signal included, the caller checks the state again.
            _ = futex::wait(
                &self.common.futex,
                Flags::empty(),
                wake_count,
                Timespec::try_from(limit).ok().as_ref(),
            );
        }
        self.common.sleepers.fetch_sub(1, SeqCst);
    }

    fn wake_all(self) {
        self.common.futex.fetch_add(1, SeqCst);
        _ = futex::wake(&self.common.futex, Flags::empty(), i32::MAX as u32);
    }
}
