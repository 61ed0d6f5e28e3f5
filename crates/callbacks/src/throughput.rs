//! Logs the speed of training.

use anyhow::Result;
use fulmen_core::{Callback, Context, Progress, Stage, State, StepReport};

/// Logs `throughput/steps_per_sec`, `throughput/items_per_sec` and the same for each of the task's
/// counters: the whole job's mean since the previous log step.
///
/// The time of the first step includes the start, and that of a step after validation includes the
/// validation. Such a step is left out unless it is the only one since the previous log step.
#[doc(alias = "ThroughputMonitor")]
#[derive(Clone, Debug, Default)]
pub struct Throughput {
    window_start: Progress,
    is_steady: bool,
}

impl Throughput {
    /// Measures by the trainer's clock.
    pub fn new() -> Self {
        Self::default()
    }

    fn rates(&self, now: &Progress) -> Vec<(String, f64)> {
        let start = &self.window_start;
        let seconds = now.elapsed().saturating_sub(start.elapsed()).as_secs_f64();
        let built_in =
            [("steps", now.global_step() - start.global_step()), ("items", now.items() - start.items())];
        let counted = now
            .counters()
            .map(|(name, total)| (name, total.saturating_sub(start.counter(name).unwrap_or(0))));
        let rate = |(name, amount)| (format!("throughput/{name}_per_sec"), amount as f64 / seconds);
        built_in.into_iter().chain(counted).filter(|_| seconds > 0.0).map(rate).collect()
    }
}

impl Callback for Throughput {
    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        if ctx.stage() == Stage::Fit {
            *self = Self { window_start: ctx.progress().clone(), is_steady: false };
        }
        Ok(())
    }

    fn on_load_checkpoint(&mut self, _: &mut Context, state: &State) -> Result<()> {
        (self.window_start, self.is_steady) = state.read(1)?;
        Ok(())
    }

    fn on_train_batch_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        if ctx.is_log_step() {
            self.rates(ctx.progress()).iter().for_each(|(name, rate)| ctx.log(name, *rate));
        }
        if ctx.is_log_step() || !self.is_steady {
            self.window_start = ctx.progress().clone();
        }
        self.is_steady = !report.validates();
        Ok(())
    }

    fn on_save_checkpoint(&mut self, _: &mut Context) -> Result<Option<State>> {
        State::new(1, &(&self.window_start, self.is_steady)).map(Some)
    }
}
