//! The rate of some work, and the time that it has left.

use std::time::{Duration, Instant};

use crate::text::{clock, number};

/// Measures only the work since its start, so that a resumed run's rate leaves out the earlier steps.
#[derive(Clone, Copy)]
pub(super) struct RateMeter {
    start: Instant,
    done_at_start: u64,
}

impl RateMeter {
    pub(super) fn starting_at(done: u64) -> Self {
        Self { start: Instant::now(), done_at_start: done }
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Leaves out time that was spent on something else.
    pub(super) fn exclude(&mut self, pause: Duration) {
        self.start += pause;
    }

    fn per_second(&self, done: u64) -> Option<f64> {
        let rate = done.saturating_sub(self.done_at_start) as f64 / self.elapsed().as_secs_f64();
        rate.is_normal().then_some(rate)
    }

    /// Such as `85.20 steps/s`, once there is a rate.
    pub(super) fn rate(&self, done: u64, unit: &str) -> Option<String> {
        self.per_second(done).map(|rate| format!("{} {unit}/s", number(rate)))
    }

    /// The time for `left` more, if there are any.
    pub(super) fn time_for(&self, done: u64, left: u64) -> Option<String> {
        let seconds = left as f64 / self.per_second(done).filter(|_| left > 0)?;
        Duration::try_from_secs_f64(seconds.ceil()).ok().map(clock)
    }
}
