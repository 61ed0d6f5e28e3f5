//! Shares burn's random generator, of which a process has only one, among the threads of a run.

use std::sync::MutexGuard;

use burn::tensor::{Device, Distribution, Tensor};

use crate::seed;

/// Whether a task's steps draw from the generator.
///
/// Steps that draw must run one at a time, each after its own seed. Steps that have never drawn run at the same
/// time, and the generator is checked afterwards: if one did draw, the round is run again, one step at a time.
/// So the result is always the same, and only a model that draws pays for it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum RngUse {
    #[default]
    Unknown,
    Never,
    Sometimes,
}

/// How a step gets the generator.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RngMode {
    /// It locks and seeds the generator.
    Exclusive,
    /// The same, and it checks afterwards whether it drew.
    ExclusiveChecked,
    /// It does neither, because the loop's thread holds the lock for the whole round.
    Shared,
}

/// One thread's use of the generator.
pub(crate) struct RngGuard<'a> {
    device: &'a Device,
    mode: RngMode,
    seed: Option<u64>,
    has_drawn: bool,
    _lock: Option<MutexGuard<'static, ()>>,
}

impl<'a> RngGuard<'a> {
    pub(crate) fn take(device: &'a Device, mode: RngMode, seed: u64) -> Self {
        let lock = (mode != RngMode::Shared).then(seed::lock_generator);
        let mut guard = Self { device, mode, seed: None, has_drawn: false, _lock: lock };
        guard.seed(seed);
        guard
    }

    pub(crate) fn seed(&mut self, seed: u64) {
        if self.mode != RngMode::Shared {
            self.check_for_draws();
            self.device.seed(seed);
            self.seed = Some(seed);
        }
    }

    /// Releases the generator, and says whether a check found that it was drawn from.
    pub(crate) fn end(mut self) -> bool {
        self.check_for_draws();
        self.has_drawn
    }

    /// burn hides the generator's state, so this compares its next numbers with those right after the seed.
    fn check_for_draws(&mut self) {
        let Some(seed) = self.seed.filter(|_| self.mode == RngMode::ExclusiveChecked) else { return };
        let draw = || Tensor::<1>::random([4], Distribution::Default, self.device).into_data();
        let next = draw();
        self.device.seed(seed);
        self.has_drawn |= next.as_bytes() != draw().as_bytes();
    }
}
