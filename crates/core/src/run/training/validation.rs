//! Validation inside a `fit`: which weights earned its scores, and what is left of a step that a signal cuts short.

use std::collections::BTreeSet;

use burn::tensor::Tensor;

use super::Training;
use crate::checkpoint::UnfinishedStep;
use crate::error::Result;
use crate::model::Model;
use crate::requests::Requests;
use crate::run::evaluation::{Evaluated, Evaluator};
use crate::run::hooks::hook;
use crate::{Progress, Stage, StepReport, StopReason};

/// The validation of the running step.
pub(super) struct Validated {
    evaluated: Evaluated,
    /// The names that training logged. They are not scores of the evaluated weights.
    of_training: BTreeSet<String>,
}

impl Validated {
    /// Whether other weights than `model` now has earned the score in `metric`, or any score.
    pub(super) fn scored_other_weights(&self, metric: Option<&str>, model: &Model) -> bool {
        self.evaluated.revision != Some(model.revision())
            && metric.is_none_or(|name| !self.of_training.contains(name))
    }

    pub(super) fn model(&self) -> &Model {
        &self.evaluated.model
    }
}

impl Training<'_> {
    /// Returns `false` if a signal has cut the pass short. The step is then unfinished.
    pub(super) fn validate_step(&mut self, report: &StepReport) -> Result<bool> {
        let media = self.run.ctx.media.len();
        let is_whole = self.validate()?;
        if !is_whole {
            let ctx = &mut self.run.ctx;
            if report.ends_epoch {
                self.epoch_values.compute_in_place(&ctx.engine.mesh)?;
            }
            ctx.media.truncate(media);
            self.unfinished = Some(UnfinishedStep {
                before: report.before.clone(),
                loss: report.read_loss(),
                updated: report.updated,
                ends_epoch: report.ends_epoch,
                values: ctx.metrics.fresh(),
                media: std::mem::take(&mut ctx.media),
                requests: Requests::default(),
            });
            ctx.metrics.end_step();
        }
        Ok(is_whole)
    }

    /// Puts the run back where it was before the step's validation.
    pub(super) fn restore_unfinished(&mut self, unfinished: UnfinishedStep) -> StepReport {
        let UnfinishedStep { before, loss, updated, ends_epoch, values, media, requests } = unfinished;
        let ctx = &mut self.run.ctx;
        ctx.metrics.refresh(&values);
        ctx.media.extend(media);
        ctx.requests = requests.merge(std::mem::take(&mut ctx.requests));
        (ctx.is_log_step, ctx.engine.phase) = (true, ctx.engine.phases.len() - 1);
        (self.flags.is_mid_update, self.flags.is_saved) = (true, false);
        let losses =
            loss.map(|loss| (Tensor::from_floats([loss as f32], ctx.device()), 1.0)).into_iter().collect();
        let validates = !self.validation_feeds.is_empty();
        StepReport { before, losses, updated, has_all_names: false, validates, ends_epoch }
    }

    pub(super) fn needs_last_validation(&self) -> bool {
        let ctx = &self.run.ctx;
        let step = ctx.progress.global_step;
        ctx.options.validate_at_end
            && matches!(ctx.stopped, Some(StopReason::Limit(_) | StopReason::Requested(_)))
            && !self.validation_feeds.is_empty()
            && step > 0
            && self.validated_at != Some(step)
    }

    /// Schedules never see these scores, so a run that is later extended trains as an unbroken one would.
    pub(super) fn validate_at_end(&mut self) -> Result<bool> {
        if !self.validate()? {
            return Ok(false);
        }
        self.flags.is_saved = false;
        let at = self.stamp();
        let before = Progress { epoch: at.epoch, ..self.run.ctx.progress.clone() };
        let report = StepReport { before, validates: true, ..StepReport::default() };
        hook!(self.run, on_step_end, &report)?;
        self.record(at)?;
        Ok(true)
    }

    fn validate(&mut self) -> Result<bool> {
        let before = self.run.ctx.metrics.clone();
        let signals = self.signals.as_ref();
        let Some(evaluated) =
            Evaluator::of(&mut self.run).run(Stage::Validate, &mut self.validation_feeds, None, signals)?
        else {
            self.run.ctx.metrics = before;
            return Ok(false);
        };
        let logged = before.fresh().into_iter().map(|(name, _)| name);
        self.validated =
            Some(Validated { evaluated, of_training: logged.chain(self.epoch_values.names()).collect() });
        (self.flags.has_validated, self.validated_at) = (true, Some(self.run.ctx.progress.global_step));
        Ok(true)
    }
}
