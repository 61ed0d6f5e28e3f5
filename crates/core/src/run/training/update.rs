//! One update: its gradients, the checks and hooks before the optimizer, and the optimizer's step.

use super::Training;
use super::gradients::PhaseResult;
use crate::data::LocalBatch;
use crate::error::{Error, Result};
use crate::run::hooks::hook;
use crate::{Activity, Parameter, StepReport, Tensors};

/// The name of their counter and their metric.
pub(super) const SKIPPED_UPDATES: &str = "skipped_updates";

impl Training<'_> {
    /// Runs the engine's phase on `batch`. It returns whether the weights have changed.
    pub(super) fn update(
        &mut self,
        batch: &mut LocalBatch,
        report: &mut StepReport,
        is_first: bool,
    ) -> Result<(bool, PhaseResult)> {
        // The forward passes may change the model's own buffers.
        let model = &self.run.ctx.engine.model;
        let buffers = model.layout().has_buffers().then(|| model.tensors(Parameter::is_buffer));
        self.run.ctx.skips_update = Some(false);
        let (mut gradients, mut result) = self.compute_gradients(batch, buffers.as_ref())?;
        if is_first {
            report.losses = std::mem::take(&mut result.losses);
        }
        if let Some(gradients) = &mut gradients {
            self.detect_anomaly(Some(gradients), report)?;
            hook!(self.run, on_before_optimizer_step, gradients)?;
        }
        let is_skipped = self.run.ctx.skips_update.take() == Some(true);
        let Some(gradients) = gradients else { return Ok((false, result)) };
        if self.run.mesh().any(is_skipped)? {
            buffers.iter().for_each(|buffers| self.run.ctx.engine.model.set_tensors(buffers));
            result.counts.counters.push((SKIPPED_UPDATES.to_owned(), 1));
            return Ok((false, result));
        }
        self.step_optimizer(gradients, report)?;
        report.updated = true;
        Ok((true, result))
    }

    fn step_optimizer(&mut self, gradients: Tensors, report: &StepReport) -> Result<()> {
        self.warn_of_zero_rate();
        // The writer's handles would make the update copy the shards, for which there may be no room.
        if self.flags.is_writing && self.run.ctx.engine.model.part().is_some() {
            self.wait_for_writer()?;
            self.run.ctx.lap(Activity::Checkpoint);
        }
        self.flags.is_mid_update = true;
        let ctx = &mut self.run.ctx;
        ctx.engine.update(gradients, &ctx.progress)?;
        self.detect_anomaly(None, report)?;
        hook!(self.run, on_after_optimizer_step)
    }

    fn warn_of_zero_rate(&mut self) {
        let ctx = &mut self.run.ctx;
        if !self.flags.has_warned_of_rate
            && ctx.engine.phases[ctx.engine.phase].has_decayed_to_zero(&ctx.progress)
        {
            self.flags.has_warned_of_rate = true;
            let step = ctx.progress.global_step + 1;
            self.run.mesh().warn(format_args!(
                "the learning rate is 0 at step {step}; spread the schedule over the whole run"
            ));
        }
    }

    /// Checks the gradients and the loss before an update, and the weights before and after it.
    fn detect_anomaly(&self, gradients: Option<&Tensors>, report: &StepReport) -> Result<()> {
        let ctx = &self.run.ctx;
        if !ctx.options.detect_anomaly {
            return Ok(());
        }
        let loss = report.read_loss().filter(|loss| !loss.is_finite());
        let what = match (
            ctx.weight_shards().first_non_finite(),
            gradients.and_then(Tensors::first_non_finite),
            loss,
        ) {
            (Some(path), ..) => format!("the value of `{path}`"),
            (_, Some(path), Some(loss)) => format!("the gradient of `{path}`, from a loss of {loss},"),
            (_, Some(path), None) => format!("the gradient of `{path}`"),
            (_, _, Some(loss)) => format!("the loss, {loss},"),
            _ => return Ok(()),
        };
        Err(Error::Anomaly { step: ctx.progress.global_step + 1, what })
    }
}
