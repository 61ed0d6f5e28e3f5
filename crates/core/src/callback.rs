//! The hooks, and what they are told.

use std::any::Any;

use anyhow::Result;
use burn::tensor::Tensor;

use crate::error::short_type_name;
use crate::{Context, Error, Planner, Predictions, Progress, Span, Stage, State, Tensors};

/// Code that runs at fixed points of a run. Hooks run on every rank: first the task's own, then the
/// callbacks in the order that they were added. An error ends the run.
///
/// ```text
/// on_plan, setup, [on_load_checkpoint], on_fit_start, [sanity check]
/// for each global batch:
///     [on_train_epoch_start]                        once an epoch, even across a resume
///     on_train_batch_start
///     for each update, by default one for each phase:
///         for each round:  forward, on_before_backward, backward, on_after_backward
///         reduce, on_before_optimizer_step, clip, update, on_after_optimizer_step
///     on_train_batch_end
///     [validation]
///     [on_train_epoch_end]
///     on_step_end
///     [on_checkpoint_complete], [on_save_checkpoint]
/// [on_checkpoint_complete], on_fit_end, teardown    after an error: on_exception, teardown
/// ```
///
/// The sanity check, validation, `validate`, `test` and `predict` are all one evaluation pass; the
/// last three have `setup` before it and `teardown` after it:
///
/// ```text
/// on_evaluation_start
/// for each loader and batch:  on_evaluation_batch_start, step, [on_predictions], on_evaluation_batch_end
/// on_evaluation_end
/// ```
///
/// Saving and stopping happen only after `on_step_end`, so a checkpoint never depends on the order of
/// the callbacks. The one exception is a signal during validation, which saves and stops between two
/// batches. The resumed run goes on with that step's `on_evaluation_start`.
#[allow(unused_variables)]
pub trait Callback: Any + Send {
    /// The name used in errors, and the key of the saved state. Callbacks that share a name are told
    /// apart by their order.
    fn name(&self) -> String {
        short_type_name::<Self>().to_owned()
    }

    /// Adjusts the plan of a `fit`, before any device opens.
    fn on_plan(&mut self, planner: &mut Planner) -> Result<()> {
        Ok(())
    }

    /// Starts any run, once the model exists. A trainer can fit many times: reset state here.
    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// Takes back the state from `on_save_checkpoint`, when `fit` resumes.
    fn on_load_checkpoint(&mut self, ctx: &mut Context, state: &State) -> Result<()> {
        Ok(())
    }

    /// Whether `validate`, `test` and `predict` also call `on_load_checkpoint`, when they are given a
    /// checkpoint. A task's own hooks always get their state.
    fn loads_for_evaluation(&self) -> bool {
        false
    }

    /// Training is about to start or to resume.
    fn on_fit_start(&mut self, ctx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// An epoch's first step is next.
    fn on_train_epoch_start(&mut self, ctx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// A global batch is about to run.
    fn on_train_batch_start(&mut self, ctx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// This process has run the forward passes of one round of micro-batches, with a loss for each that was not
    /// skipped. A rank with no items has no round, so use no collective here.
    ///
    /// Hooks come in the same order under every strategy. But a pipeline interleaves its forward and backward
    /// passes, so under `pipeline` the round's backward passes have also run by now.
    fn on_before_backward(&mut self, ctx: &mut Context, losses: &[Tensor<1>]) -> Result<()> {
        Ok(())
    }

    /// That round's gradients have been added to the sum. Use no collective here either.
    fn on_after_backward(&mut self, ctx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// The global batch's mean gradients are known, the same on all ranks and not yet clipped.
    /// It is not called when every micro-batch was skipped, or f16 overflowed. Under `sharded` a rank sees only
    /// its share of them; [`Context::norm`] covers all.
    fn on_before_optimizer_step(&mut self, ctx: &mut Context, gradients: &mut Tensors) -> Result<()> {
        Ok(())
    }

    /// The weights have been updated.
    fn on_after_optimizer_step(&mut self, ctx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// The global batch is finished and counted. At a log step its values are in the metrics.
    fn on_train_batch_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        Ok(())
    }

    /// The epoch's data is used up, its validation has run, and its per-epoch values are in the metrics.
    /// An epoch that a limit cuts short does not end: a resumed run carries on inside it.
    fn on_train_epoch_end(&mut self, ctx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// Everything that belongs to this step has happened, so this is the place to act on scores.
    fn on_step_end(&mut self, ctx: &mut Context, report: &StepReport) -> Result<()> {
        Ok(())
    }

    /// A checkpoint is being taken: return the state to keep in it. Rank 0's is saved.
    fn on_save_checkpoint(&mut self, ctx: &mut Context) -> Result<Option<State>> {
        Ok(None)
    }

    /// The checkpoint `name`, of the run at `progress`, is whole in the run's storage and would survive a kill.
    ///
    /// Saves run beside training, so this comes at the end of some later step, but always before the next save
    /// starts. It is called on rank 0 alone, so use no collective here.
    fn on_checkpoint_complete(&mut self, ctx: &mut Context, name: &str, progress: &Progress) -> Result<()> {
        Ok(())
    }

    /// Training has stopped and its last checkpoint is on disk. Weights set here reach the caller, and
    /// any checkpoint asked for here, but never `last`.
    fn on_fit_end(&mut self, ctx: &mut Context) -> Result<()> {
        Ok(())
    }

    /// An evaluation pass begins.
    fn on_evaluation_start(&mut self, ctx: &mut Context, pass: &Pass) -> Result<()> {
        Ok(())
    }

    /// A batch is about to be evaluated.
    fn on_evaluation_batch_start(&mut self, ctx: &mut Context, pass: &Pass) -> Result<()> {
        Ok(())
    }

    /// A batch has been predicted. Every rank sees all of its rows, in the data's order.
    fn on_predictions(&mut self, ctx: &mut Context, pass: &Pass, rows: &Predictions) -> Result<()> {
        Ok(())
    }

    /// A batch has been evaluated and counted.
    fn on_evaluation_batch_end(&mut self, ctx: &mut Context, pass: &Pass) -> Result<()> {
        Ok(())
    }

    /// The pass is over. Its results are in the metrics, unless it was the sanity check.
    fn on_evaluation_end(&mut self, ctx: &mut Context, pass: &Pass) -> Result<()> {
        Ok(())
    }

    /// The run has failed, here or on another rank. Collectives no longer work, and an error from this
    /// hook is only logged.
    fn on_exception(&mut self, ctx: &mut Context, error: &Error) -> Result<()> {
        Ok(())
    }

    /// Ends any run, failed or not.
    fn teardown(&mut self, ctx: &mut Context) -> Result<()> {
        Ok(())
    }
}

/// What happened in one training step.
#[derive(Clone, Default)]
pub struct StepReport {
    pub(crate) before: Progress,
    pub(crate) losses: Vec<(Tensor<1>, f64)>,
    pub(crate) updated: bool,
    /// It has updated and every phase has run by now, so a counter or a metric that is missing is a mistake.
    pub(crate) has_all_names: bool,
    pub(crate) validates: bool,
    pub(crate) ends_epoch: bool,
}

impl StepReport {
    /// Where training stood before the step. Its epoch is the step's.
    pub fn before(&self) -> &Progress {
        &self.before
    }

    /// Whether any weights were updated. They are not if every micro-batch was skipped, f16 overflowed, or a hook
    /// [skipped](Context::skip_update) the update.
    pub fn updated(&self) -> bool {
        self.updated
    }

    /// Whether a validation pass belongs to this step.
    pub fn validates(&self) -> bool {
        self.validates
    }

    /// Whether this step is its epoch's last.
    pub fn ends_epoch(&self) -> bool {
        self.ends_epoch
    }

    /// Whether a multiple of `interval` falls in this step. A unit that no step counts is an error.
    pub fn ends_interval(&self, ctx: &Context, interval: &Span) -> Result<bool, Error> {
        self.require_unit(ctx, interval)?;
        Ok(match interval {
            Span::Epochs(epochs) => self.ends_epoch && (self.before.epoch + 1).is_multiple_of(*epochs),
            _ => ctx.progress.crossed(interval, &self.before),
        })
    }

    /// Whether training had lasted `span` before this step. A unit that no step counts is an error.
    pub fn follows(&self, ctx: &Context, span: &Span) -> Result<bool, Error> {
        self.require_unit(ctx, span).map(|()| self.before.reached(span))
    }

    fn require_unit(&self, ctx: &Context, span: &Span) -> Result<(), Error> {
        if self.has_all_names { ctx.progress.require_unit(span) } else { Ok(()) }
    }

    /// The weighted mean loss of this process's micro-batches in the first update. It waits for the device.
    pub fn read_loss(&self) -> Option<f64> {
        let weighted = self.losses.iter().map(|(loss, weight)| loss.clone().into_scalar::<f64>() * weight);
        let weight: f64 = self.losses.iter().map(|(_, weight)| weight).sum();
        (weight > 0.0).then(|| weighted.sum::<f64>() / weight)
    }
}

/// Where an evaluation pass stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(alias = "evaluation_epoch")]
pub struct Pass {
    /// What the pass is for.
    pub stage: Stage,
    /// The name of the running loader.
    pub loader: String,
    /// Batches finished, over all loaders.
    pub batches_done: u64,
    /// Batches in all loaders, unless one is a stream with no limit.
    pub batches: Option<u64>,
}
