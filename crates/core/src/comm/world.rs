//! The one place that knows this process's rank and the number of ranks, which change under `min_ranks`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Roster;

/// Named values that all ranks must have alike.
pub(crate) type Facts = BTreeMap<String, String>;

/// Only the loop's thread changes it, and only while no collective is under way.
#[derive(Default)]
pub(super) struct World {
    generation: AtomicU64,
    rank: AtomicUsize,
    size: AtomicUsize,
    /// This process has come late, and goes through the start of its run without the others.
    pub(super) is_joining: AtomicBool,
    /// A loss must fail the collective, because the caller repeats the work around it.
    pub(super) is_in_repeatable: AtomicBool,
    /// What the ranks have agreed on in this run. A joiner takes them from the front.
    agreed: Mutex<VecDeque<Facts>>,
}

impl World {
    pub(super) fn new(roster: Roster) -> Self {
        let world = Self { is_joining: roster.is_waiting.into(), ..Self::default() };
        world.set(roster);
        world
    }

    pub(super) fn set(&self, Roster { generation, rank, size, .. }: Roster) {
        self.generation.store(generation, Relaxed);
        self.rank.store(rank, Relaxed);
        self.size.store(size, Relaxed);
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub(super) fn rank(&self) -> usize {
        self.rank.load(Relaxed)
    }

    pub(super) fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    pub(super) fn agreed(&self) -> MutexGuard<'_, VecDeque<Facts>> {
        self.agreed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
