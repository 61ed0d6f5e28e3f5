//! The checkpoints that one callback keeps, and which of them a new one evicts.

use std::collections::BTreeSet;

use fulmen_core::Bound;
use fulmen_core::metrics::Monitor;
use serde::{Deserialize, Serialize};

/// A checkpoint that a [`ModelCheckpoint`](crate::ModelCheckpoint) keeps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KeptCheckpoint {
    /// Its folder's name, under the run folder's `checkpoints`.
    pub name: String,
    /// The epoch, from 0, of the step after which it was saved.
    pub epoch: u64,
    /// The number of steps behind it.
    pub step: u64,
    /// The monitored score, if there is a monitor.
    pub score: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct TopK {
    /// Oldest first.
    pub(super) kept: Vec<KeptCheckpoint>,
    pub(super) best: Option<KeptCheckpoint>,
}

impl TopK {
    pub(super) fn insert(&mut self, new: KeptCheckpoint) {
        self.kept.insert(self.kept.partition_point(|kept| kept.step <= new.step), new);
    }

    /// Removes and returns the checkpoint with exactly this step and score.
    pub(super) fn take(&mut self, step: u64, score: Option<f64>) -> Option<KeptCheckpoint> {
        let is_same = |kept: &KeptCheckpoint| {
            kept.step == step && kept.score.map(f64::to_bits) == score.map(f64::to_bits)
        };
        self.kept.iter().rposition(is_same).map(|index| self.kept.remove(index))
    }

    /// Whether a checkpoint with this score is among the top `capacity`. A tie goes to the older one.
    pub(super) fn admits(&self, score: Option<f64>, capacity: Bound, monitor: Option<&Monitor>) -> bool {
        let stays_ahead = |kept: &&KeptCheckpoint| match (monitor, score, kept.score) {
            (Some(monitor), Some(score), Some(other)) => !monitor.prefers(score, other),
            _ => false,
        };
        Bound::Finite(self.kept.iter().filter(stays_ahead).count() as u64) < capacity
    }

    /// Drops the worst, or with no monitor the oldest, if there are too many or no room for a new one.
    pub(super) fn evict(
        &mut self,
        capacity: Bound,
        has_new: bool,
        monitor: Option<&Monitor>,
    ) -> Option<KeptCheckpoint> {
        if Bound::Finite(self.kept.len() as u64 + u64::from(has_new)) <= capacity {
            return None;
        }
        let worse = |a: usize, b: usize| match (monitor, self.kept[a].score, self.kept[b].score) {
            (Some(monitor), Some(older), Some(newer)) if !monitor.prefers(newer, older) => b,
            _ => a,
        };
        let worst = (0..self.kept.len()).reduce(worse)?;
        Some(self.kept.remove(worst))
    }

    /// `name`, with `-v1` and so on after it if a kept checkpoint has it or it is `taken`.
    pub(super) fn free_name(&self, name: &str, taken: &BTreeSet<String>) -> String {
        let mut free = name.to_owned();
        let mut version = 0;
        while taken.contains(&free) || self.kept.iter().any(|kept| kept.name == free) {
            version += 1;
            free = format!("{name}-v{version}");
        }
        free
    }
}
