//! Shares the device's random generator, of which a process has only one, among the threads of a run.

use std::sync::MutexGuard;

use burn::tensor::{Device, Distribution, Tensor};

use crate::seed;

/// Whether a task's steps draw from the generator.
///
/// Steps that draw must take turns, each after its own seed. Steps that have never drawn run at the
/// same time, and the generator is checked afterwards: if one did draw, the round is run again in
/// turns. So the result is always that of taking turns, and only a model that draws pays for it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Draws {
    #[default]
    Unknown,
    Never,
    Sometimes,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Manner {
    InTurns,
    InTurnsWatching,
    /// The loop's thread holds the turn for all.
    Together,
}

/// One thread's use of the generator.
pub(crate) struct Turn<'a> {
    device: &'a Device,
    manner: Manner,
    seed: Option<u64>,
    has_drawn: bool,
    _lock: Option<MutexGuard<'static, ()>>,
}

impl<'a> Turn<'a> {
    pub(super) fn take(device: &'a Device, manner: Manner, seed: u64) -> Self {
        let lock = (manner != Manner::Together).then(seed::take_turn);
        let mut turn = Self { device, manner, seed: None, has_drawn: false, _lock: lock };
        turn.seed(seed);
        turn
    }

    pub(crate) fn seed(&mut self, seed: u64) {
        if self.manner != Manner::Together {
            self.watch();
            self.device.seed(seed);
            self.seed = Some(seed);
        }
    }

    /// Whether anything was seen to draw.
    pub(super) fn end(mut self) -> bool {
        self.watch();
        self.has_drawn
    }

    fn watch(&mut self) {
        let Some(seed) = self.seed.filter(|_| self.manner == Manner::InTurnsWatching) else { return };
        let draw = || Tensor::<1>::random([4], Distribution::Default, self.device).into_data();
        let next = draw();
        self.device.seed(seed);
        self.has_drawn |= next.as_bytes() != draw().as_bytes();
    }
}
