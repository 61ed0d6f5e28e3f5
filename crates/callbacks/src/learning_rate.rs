//! Logs learning rates.

use anyhow::Result;
use fulmen_core::{Callback, Context, StepReport, Tensors};

/// Logs the rates that each log step's updates used: `lr`, then `/phase` and `/group` where there are
/// some. A phase that made no update logs none.
///
/// Add it after any callback that sets the rate in `on_before_optimizer_step`.
#[derive(Clone, Debug, Default)]
pub struct LearningRateMonitor {
    /// Of the update that is under way, which a hook may still skip.
    pending: Vec<(String, f64)>,
    used: Vec<(String, f64)>,
}

impl LearningRateMonitor {
    /// Watches every optimizer and group.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Callback for LearningRateMonitor {
    fn on_train_batch_start(&mut self, _: &mut Context) -> Result<()> {
        self.used.clear();
        Ok(())
    }

    // The rates are read at every step: it is not yet known whether this is a log step, and after the update
    // the schedules have moved on.
    fn on_before_optimizer_step(&mut self, ctx: &mut Context, _: &mut Tensors) -> Result<()> {
        let rates = ctx.learning_rates();
        self.pending = rates.into_iter().filter(|(name, _)| belongs_to(name, ctx.phase())).collect();
        Ok(())
    }

    fn on_after_optimizer_step(&mut self, _: &mut Context) -> Result<()> {
        self.used.append(&mut self.pending);
        Ok(())
    }

    fn on_train_batch_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        if ctx.is_log_step() {
            self.used.iter().for_each(|(name, rate)| ctx.log(name, *rate));
        }
        Ok(())
    }
}

fn belongs_to(rate: &str, phase: &str) -> bool {
    let group = rate.strip_prefix("lr/").and_then(|rest| rest.strip_prefix(phase));
    phase.is_empty() || group.is_some_and(|group| group.is_empty() || group.starts_with('/'))
}
