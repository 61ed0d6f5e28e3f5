//! Where a step's time goes.

use std::time::{Duration, Instant};

/// A kind of work that the loop does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Activity {
    /// Loading and collating, or waiting for the workers that do.
    Data,
    /// The task's training step.
    Forward,
    /// Backpropagation and accumulation.
    Backward,
    /// Summing over devices and ranks, with the wait for the slowest.
    Reduction,
    /// Clipping and the update.
    Optimizer,
    /// Callbacks and the task's own hooks.
    Hooks,
    /// The task's validation, test or prediction step.
    Evaluation,
    /// Reading logged values and passing them to the loggers.
    Logging,
    /// Taking a snapshot, and waiting for the previous one to be written.
    Checkpoint,
}

/// One stretch of host time. On a device that queues work, the wait falls on whatever reads a result.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// What the loop was doing.
    pub activity: Activity,
    /// When it began.
    pub start: Instant,
    /// How long it took.
    pub duration: Duration,
}

/// A lap timer that costs one branch until a callback turns it on.
#[derive(Default)]
pub(crate) struct Timeline {
    lap_start: Option<Instant>,
    laps: Vec<Timing>,
}

impl Timeline {
    /// Attributes the time since the previous lap to `activity`.
    pub(crate) fn lap(&mut self, activity: Activity) {
        if let Some(start) = self.lap_start {
            let now = Instant::now();
            self.laps.push(Timing { activity, start, duration: now - start });
            self.lap_start = Some(now);
        }
    }

    pub(crate) fn take(&mut self) -> Vec<Timing> {
        self.lap_start.get_or_insert_with(Instant::now);
        std::mem::take(&mut self.laps)
    }
}
