//! The trainer, as a function sees it while it is recorded.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, bail};
use fulmen_autodiff::internal::{self as autodiff, Delivery, Erased, Exchange, Host, Replay};
use fulmen_fused::Kernels;

pub(super) struct TracingHost {
    recomputes_blocks: bool,
    synchronizes_batch_norm: bool,
    seeds: Arc<Seeds>,
}

/// Seeds differ from step to step, so the recording has only their indices.
struct Seeds {
    kernels: Arc<dyn Kernels>,
    next: AtomicUsize,
}

impl Seeds {
    fn use_next(&self) -> usize {
        let index = self.next.fetch_add(1, Relaxed);
        self.kernels.tracer().expect("it is recording").note_seed(index);
        index
    }
}

impl TracingHost {
    pub(super) fn new(kernels: Arc<dyn Kernels>, outer: &dyn Host) -> Arc<Self> {
        Arc::new(Self {
            recomputes_blocks: outer.recomputes_blocks(),
            synchronizes_batch_norm: outer.synchronizes_batch_norm(),
            seeds: Arc::new(Seeds { kernels, next: AtomicUsize::new(0) }),
        })
    }

    /// How many the forward pass has used.
    pub(super) fn seeds(&self) -> usize {
        self.seeds.next.load(Relaxed)
    }
}

impl Host for TracingHost {
    fn recomputes_blocks(&self) -> bool {
        self.recomputes_blocks
    }

    fn synchronizes_batch_norm(&self) -> bool {
        self.synchronizes_batch_norm
    }

    fn reseed(&self) -> Replay {
        let (index, seeds) = (self.seeds.use_next(), self.seeds.clone());
        Box::new(move |work| {
            let next = seeds.next.swap(index, Relaxed);
            seeds.use_next();
            work();
            seeds.next.store(next, Relaxed);
            // A function that differentiates within itself goes on with a new seed, as a step does.
            if autodiff::host().is_some() {
                seeds.use_next();
            }
        })
    }

    fn take_seeds(&self, _: usize) -> Vec<u64> {
        unreachable!("a `jit` within another is a plain call")
    }

    fn is_tracing(&self) -> bool {
        true
    }

    fn exchange(&self, _: Erased, _: bool) -> Result<Exchange> {
        bail!("a function in `jit` cannot gather across devices; call that part outside it")
    }

    fn expect_gradient(&self, _: usize) -> Delivery {
        unreachable!("no leaf is watched")
    }

    fn note_conflict(&self) {}
}
