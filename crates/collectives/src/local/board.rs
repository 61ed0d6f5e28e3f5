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

/// The part of the board that all ranks write. Zeroes are the initial state, here and in [`Desk`].
#[repr(C, align(128))]
pub(super) struct Common {
    /// A futex that changes whenever a sleeper may have something to wake for.
    bell: AtomicU32,
    sleepers: AtomicU32,
    /// One more than the rank whose desk holds the job's first failure.
    first_reporter: AtomicU32,
}

/// One rank's part of the board, on cache lines of its own.
#[repr(C, align(128))]
pub(super) struct Desk {
    /// The last round whose messages are in this rank's mailbox. Rounds count from 1.
    round: AtomicU64,
    headers: [[AtomicU64; 2]; 2],
    has_left: AtomicU32,
    culprit: AtomicU32,
    cause_len: AtomicU32,
    cause: [AtomicU8; Failure::MAX_CAUSE],
}

/// The board, as one rank uses it.
#[derive(Clone, Copy)]
pub(super) struct Board<'a> {
    common: &'a Common,
    desks: &'a [Desk],
    rank: usize,
}

impl<'a> Board<'a> {
    pub(super) fn new(common: &'a Common, desks: &'a [Desk], rank: usize) -> Self {
        Self { common, desks, rank }
    }

    pub(super) fn ranks(self) -> usize {
        self.desks.len()
    }

    /// Announces that this rank's mailbox for `round` is filled. The last rank to do so wakes the others.
    pub(super) fn arrive(self, round: u64, header: Header) {
        let desk = &self.desks[self.rank];
        desk.headers[round as usize % 2]
            .iter()
            .zip(header)
            .for_each(|(word, value)| word.store(value, Relaxed));
        desk.round.store(round, SeqCst);
        if self.common.sleepers.load(SeqCst) > 0 && self.is_complete(round) {
            self.ring();
        }
    }

    pub(super) fn header(self, rank: usize, round: u64) -> Header {
        self.desks[rank].headers[round as usize % 2].each_ref().map(|word| word.load(Relaxed))
    }

    pub(super) fn has_reached(self, rank: usize, round: u64) -> bool {
        self.desks[rank].round.load(SeqCst) >= round
    }

    pub(super) fn is_complete(self, round: u64) -> bool {
        (0..self.ranks()).all(|rank| self.has_reached(rank, round))
    }

    /// Records an orderly departure. Leaving a failed job is not one.
    pub(super) fn mark_left(self, rank: usize) {
        if !self.has_failed() {
            self.desks[rank].has_left.store(1, SeqCst);
            self.ring();
        }
    }

    pub(super) fn has_left(self, rank: usize) -> bool {
        self.desks[rank].has_left.load(SeqCst) != 0
    }

    /// Records `failure`, unless it is not the first.
    pub(super) fn report(self, failure: &Failure) {
        // A rank and its supervisor share a desk.
        static ONE_THREAD: Mutex<()> = Mutex::new(());
        let _guard = ONE_THREAD.lock().unwrap_or_else(PoisonError::into_inner);
        if self.has_failed() {
            return;
        }
        let (desk, cause) = (&self.desks[self.rank], failure.cause());
        desk.culprit.store(failure.rank as u32, Relaxed);
        desk.cause_len.store(cause.len() as u32, Relaxed);
        desk.cause.iter().zip(cause.bytes()).for_each(|(cell, byte)| cell.store(byte, Relaxed));
        _ = self.common.first_reporter.compare_exchange(0, self.rank as u32 + 1, SeqCst, SeqCst);
        self.ring();
    }

    pub(super) fn has_failed(self) -> bool {
        self.common.first_reporter.load(SeqCst) != 0
    }

    pub(super) fn failure(self) -> Option<Failure> {
        let desk = &self.desks[self.common.first_reporter.load(SeqCst).checked_sub(1)? as usize];
        let cells = desk.cause.iter().take(desk.cause_len.load(Relaxed) as usize);
        let cause: Vec<u8> = cells.map(|cell| cell.load(Relaxed)).collect();
        Some(Failure::new(desk.culprit.load(Relaxed) as usize, &String::from_utf8_lossy(&cause)))
    }

    /// Read this before looking at the board, and pass it to [`sleep`](Self::sleep), so that no news is missed.
    pub(super) fn rings(self) -> u32 {
        self.common.bell.load(SeqCst)
    }

    /// Sleeps until `round` is complete, the bell rings again or `limit` passes. May return early.
    pub(super) fn sleep(self, rings: u32, round: u64, limit: Duration) {
        self.common.sleepers.fetch_add(1, SeqCst);
        // The last rank to arrive rings only if it sees a sleeper, so look again after becoming one.
        if !self.is_complete(round) {
            // Whatever ends the wait, a signal included, the caller looks at the board again.
            _ = futex::wait(
                &self.common.bell,
                Flags::empty(),
                rings,
                Timespec::try_from(limit).ok().as_ref(),
            );
        }
        self.common.sleepers.fetch_sub(1, SeqCst);
    }

    fn ring(self) {
        self.common.bell.fetch_add(1, SeqCst);
        _ = futex::wake(&self.common.bell, Flags::empty(), i32::MAX as u32);
    }
}
