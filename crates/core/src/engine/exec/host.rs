//! The trainer, as the code inside a model sees it during one forward pass.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use fulmen_autodiff::internal::{Delivery, Erased, Exchange, Host, Replay};

use crate::comm::Meeting;
use crate::engine::overlap::Overlap;
use crate::error::refuse;
use crate::rng;

#[derive(Clone)]
pub(super) struct StepHost {
    pub(super) recomputes_blocks: bool,
    pub(super) synchronizes_batch_norm: bool,
    pub(super) meeting: Option<Arc<Meeting>>,
    pub(super) overlap: Option<Arc<Overlap>>,
    pub(super) has_conflict: Arc<AtomicBool>,
    /// The index of the device among this process's.
    pub(super) device: usize,
}

impl Host for StepHost {
    fn recomputes_blocks(&self) -> bool {
        self.recomputes_blocks
    }

    fn synchronizes_batch_norm(&self) -> bool {
        self.synchronizes_batch_norm
    }

    fn reseed(&self) -> Replay {
        rng::reseed()
    }

    fn take_seeds(&self, count: usize) -> Vec<u64> {
        rng::take_seeds(count)
    }

    fn exchange(&self, rows: Erased, is_tracked: bool) -> Result<Exchange> {
        let Some(meeting) = &self.meeting else {
            refuse!(
                "the step gathers across devices, and a pipeline's chunks run one after another; choose `ddp` or `fsdp`"
            )
        };
        rng::unlocked(|| meeting.exchange(self.device, rows, is_tracked))
    }

    fn note_conflict(&self) {
        self.has_conflict.store(true, Ordering::Relaxed);
    }

    fn expect_gradient(&self, leaf: usize) -> Delivery {
        self.overlap.as_ref().expect("no leaf is watched without it").expect(self.device, leaf)
    }
}
