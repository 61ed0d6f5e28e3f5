//! A process's part of a global batch, as references to items.

use std::ops::Range;
use std::sync::mpsc::Receiver;

use anyhow::{Result, anyhow};

use super::loader::{ItemRef, Loaded};
use super::sampler::StepItems;

/// This process's part of one global batch.
pub(crate) struct LocalBatch {
    /// The rounds run one after another, and the micro-batches of a round at once.
    pub(crate) rounds: Vec<Vec<MicroBatch>>,
    /// The positions that the step covers, over all processes.
    pub(crate) positions: Range<u64>,
    /// Whether this process has, or may have, items after this step.
    pub(crate) has_more: bool,
    /// The corrupt items that it has left out.
    pub(crate) skipped: u64,
    halvings: u32,
}

/// The items for one call of the task's step. There is at least one.
pub(crate) struct MicroBatch {
    pub(super) items: Vec<ItemRef>,
    pub(super) prefetched: Option<Prefetched>,
}

pub(super) enum Prefetched {
    Pending(Receiver<Result<Loaded>>),
    Ready(Loaded),
}

impl Prefetched {
    pub(super) fn wait(self) -> Result<Loaded> {
        match self {
            Self::Pending(loaded) => {
                loaded.recv().unwrap_or_else(|_| Err(anyhow!("the worker threads have ended")))
            }
            Self::Ready(loaded) => Ok(loaded),
        }
    }
}

impl MicroBatch {
    pub(crate) fn items(&self) -> usize {
        self.items.len()
    }

    pub(crate) fn positions(&self) -> impl Iterator<Item = u64> {
        self.items.iter().map(|item| item.position)
    }

    pub(crate) fn first_position(&self) -> u64 {
        self.items[0].position
    }

    /// The same items, to be loaded once more.
    pub(crate) fn reloaded(&self) -> Self {
        Self { items: self.items.clone(), prefetched: None }
    }
}

impl LocalBatch {
    pub(super) fn new(StepItems { rounds, positions, has_more }: StepItems) -> Self {
        let micro_batch = |items| MicroBatch { items, prefetched: None };
        let rounds = rounds.into_iter().map(|round| round.into_iter().map(micro_batch).collect());
        Self { rounds: rounds.collect(), positions, has_more, skipped: 0, halvings: 0 }
    }

    /// Drops what has been loaded, which is on the devices of one stage.
    pub(crate) fn unload(&mut self) {
        self.rounds.iter_mut().flatten().for_each(|micro_batch| micro_batch.prefetched = None);
    }

    pub(crate) fn can_be_halved(&self) -> bool {
        self.rounds.iter().flatten().any(|micro_batch| micro_batch.items() > 1)
    }

    /// Turns each round into two, until that has been done so many times.
    pub(super) fn halve(&mut self, halvings: u32) {
        for _ in self.halvings..halvings {
            let halves = |round: Vec<MicroBatch>| {
                let half = |items: &[ItemRef]| MicroBatch { items: items.to_vec(), prefetched: None };
                let pairs = round.iter().map(|it| it.items.split_at(it.items().div_ceil(2)));
                let (first, mut second): (Vec<_>, Vec<_>) = pairs.map(|(a, b)| (half(a), half(b))).unzip();
                second.retain(|micro_batch| micro_batch.items() > 0);
                [first, second]
            };
            self.rounds = self.rounds.drain(..).flat_map(halves).filter(|round| !round.is_empty()).collect();
        }
        self.halvings = halvings;
    }

    /// The size of the global batch. A stream that has ended leaves some of those positions empty.
    pub(crate) fn global_items(&self) -> f64 {
        (self.positions.end - self.positions.start) as f64
    }

    pub(crate) fn items(&self) -> u64 {
        self.rounds.iter().flatten().map(|micro_batch| micro_batch.items() as u64).sum()
    }
}
