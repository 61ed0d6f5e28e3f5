//! The checkpoints that one callback keeps, and which of them gives way to a new one.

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
pub(super) struct Shelf {
    /// Oldest first.
    pub(super) kept: Vec<KeptCheckpoint>,
    pub(super) best: Option<KeptCheckpoint>,
}

impl Shelf {
    /// Whether a checkpoint with this score is among the top `capacity`. A tie goes to the older one.
    pub(super) fn admits(&self, score: Option<f64>, capacity: Bound, monitor: Option<&Monitor>) -> bool {
        let stays_ahead = |kept: &&KeptCheckpoint| match (monitor, score, kept.score) {
            (Some(monitor), Some(score), Some(other)) => !monitor.prefers(score, other),
            _ => false,
        };
        Bound::Finite(self.kept.iter().filter(stays_ahead).count() as u64) < capacity
    }

    /// Makes room for one more by dropping the worst, or with no monitor the oldest.
    pub(super) fn evict(&mut self, capacity: Bound, monitor: Option<&Monitor>) -> Option<KeptCheckpoint> {
        if Bound::Finite(self.kept.len() as u64) < capacity {
            return None;
        }
        let worse = |a: usize, b: usize| match (monitor, self.kept[a].score, self.kept[b].score) {
            (Some(monitor), Some(older), Some(newer)) if !monitor.prefers(newer, older) => b,
            _ => a,
        };
        let worst = (0..self.kept.len()).reduce(worse)?;
        Some(self.kept.remove(worst))
    }

    /// `name`, with `-v1` and so on after it if a kept checkpoint has it.
    pub(super) fn free_name(&self, name: &str) -> String {
        let mut free = name.to_owned();
        let mut version = 0;
        while self.kept.iter().any(|kept| kept.name == free) {
            version += 1;
            free = format!("{name}-v{version}");
        }
        free
    }
}
