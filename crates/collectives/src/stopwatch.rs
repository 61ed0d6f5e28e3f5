//! Measures a wait without the time in which this process was suspended.
//!
//! Every clock runs on while a process is suspended, and a library cannot install a SIGCONT handler. So a waiter
//! reads the clock often, and takes a long gap between two readings for a suspension.

use std::time::{Duration, Instant};

/// A waiter must read its stopwatch at least this often.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// The most that one gap between two readings counts for.
const LONGEST_GAP: Duration = TICK.saturating_mul(4);

pub(crate) struct Stopwatch {
    last_reading: Instant,
    counted: Duration,
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self { last_reading: Instant::now(), counted: Duration::ZERO }
    }

    pub(crate) fn elapsed(&mut self) -> Duration {
        let now = Instant::now();
        self.counted += (now - self.last_reading).min(LONGEST_GAP);
        self.last_reading = now;
        self.counted
    }
}
