//! Shares burn's random generator, of which a process has only one, among the threads of a run.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::MutexGuard;

use burn::tensor::{Device, Distribution, Tensor};
use fulmen_autodiff::internal::Replay;

use crate::seed::{self, GeneratorLock, Purpose};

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

/// One thread's use of the generator. Its state is the thread's, so that code inside a model can [`reseed`].
pub(crate) struct RngGuard<'a>(PhantomData<MutexGuard<'a, ()>>);

struct Held {
    device: Device,
    mode: RngMode,
    position: Position,
    /// The latest seed, while draws since then are still to be checked for.
    unchecked: Option<u64>,
    has_drawn: bool,
    lock: Option<GeneratorLock>,
}

#[derive(Clone, Copy)]
struct Position {
    seed: u64,
    reseeds: u64,
}

impl Position {
    fn current_seed(self) -> u64 {
        if self.reseeds == 0 { self.seed } else { seed::derive(self.seed, Purpose::Block, &[self.reseeds]) }
    }
}

thread_local! {
    /// Innermost last.
    static HELD: RefCell<Vec<Held>> = const { RefCell::new(Vec::new()) };
}

fn with_innermost<T>(work: impl FnOnce(&mut Held) -> T) -> Option<T> {
    HELD.with_borrow_mut(|all| all.last_mut().map(work))
}

impl RngGuard<'_> {
    pub(crate) fn take(device: &Device, mode: RngMode, seed: u64) -> Self {
        Self::at(device.clone(), mode, Position { seed, reseeds: 0 })
    }

    fn at(device: Device, mode: RngMode, position: Position) -> Self {
        let is_nested = HELD.with_borrow(|all| !all.is_empty());
        let lock = (mode != RngMode::Shared && !is_nested).then(|| seed::lock_generator(&device));
        let mut held = Held { device, mode, position, unchecked: None, has_drawn: false, lock };
        held.go_to(position);
        HELD.with_borrow_mut(|all| all.push(held));
        Self(PhantomData)
    }

    pub(crate) fn seed(&mut self, seed: u64) {
        with_innermost(|held| held.go_to(Position { seed, reseeds: 0 }));
    }

    /// Releases the generator, and says whether a check found that it was drawn from.
    pub(crate) fn end(self) -> bool {
        with_innermost(Held::check_for_draws) == Some(true)
    }
}

impl Drop for RngGuard<'_> {
    fn drop(&mut self) {
        HELD.with_borrow_mut(Vec::pop);
    }
}

/// Gives the generator the next seed of this thread's step.
pub(crate) fn reseed() -> Replay {
    let Some((device, mode, position)) = with_innermost(|held| {
        held.go_to(Position { reseeds: held.position.reseeds + 1, ..held.position });
        (held.device.clone(), held.mode, held.position)
    }) else {
        return Box::new(|work| work());
    };
    Box::new(move |work| {
        // Within the step itself, the draws so far are checked first, and the later ones get a new seed.
        with_innermost(Held::check_for_draws);
        let guard =
            RngGuard::at(device, if mode == RngMode::Shared { mode } else { RngMode::Exclusive }, position);
        work();
        drop(guard);
        drop(reseed());
    })
}

/// The next seeds of this thread's step, which the generator is not given.
pub(crate) fn take_seeds(count: usize) -> Vec<u64> {
    let next = |held: &mut Held| {
        held.position.reseeds += 1;
        held.position.current_seed()
    };
    (0..count).map(|_| with_innermost(next).expect("a step holds the generator")).collect()
}

/// Lets other threads have the generator during `wait`. The caller must [`reseed`] afterwards.
pub(crate) fn unlocked<T>(wait: impl FnOnce() -> T) -> T {
    let had_lock = with_innermost(|held| {
        held.check_for_draws();
        held.lock.take().is_some()
    });
    let outcome = wait();
    if had_lock == Some(true) {
        with_innermost(|held| held.lock = Some(seed::lock_generator(&held.device)));
    }
    outcome
}

impl Held {
    fn go_to(&mut self, position: Position) {
        self.position = position;
        if self.mode != RngMode::Shared {
            self.check_for_draws();
            let seed = position.current_seed();
            self.device.seed(seed);
            self.unchecked = (self.mode == RngMode::ExclusiveChecked).then_some(seed);
        }
    }

    /// burn hides the generator's state, so this compares its next numbers with those right after the seed.
    fn check_for_draws(&mut self) -> bool {
        if let Some(seed) = self.unchecked.take() {
            let draw = || Tensor::<1>::random([4], Distribution::Default, &self.device).into_data();
            let next = draw();
            self.device.seed(seed);
            self.has_drawn |= next.as_bytes() != draw().as_bytes();
        }
        self.has_drawn
    }
}
