//! A `fit` from its start to its end, around the loop in `training.rs`.

use std::any::Any;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::time::Duration;

use burn::tensor::FloatDType;
use serde_json::json;

use super::divergence::Divergence;
use super::signals::Signals;
use super::training::{Flags, Training};
use super::{Origin, Run, Settings, hook, memory, warn_on};
use crate::checkpoint::{BEST, Checkpoint, LAST, Store, Writer};
use crate::data::{AnyData, Feed};
use crate::error::{Error, Result, guard_hook, guard_own, refuse};
use crate::logger::Status;
use crate::metrics::{Aggregator, Metrics};
use crate::optim::Phase;
use crate::precision::LossScale;
use crate::task::{AnyTask, Erased};
use crate::{Activity, Bound, Context, Progress, Stage, StopReason, Task, Trainer};

/// A `fit` in progress, for a caller who writes the outer loop. See [`Trainer::start`].
///
/// Dropping it before [`finish`](Self::finish) fails the run, so that no other rank waits for it.
#[must_use]
pub struct Fit<'t, T> {
    /// It is gone once the run has ended.
    training: Option<Training<'t>>,
    task: PhantomData<T>,
}

/// The result of a `fit`.
#[non_exhaustive]
pub struct Fitted<T: Task> {
    /// The trained model, in evaluation mode.
    pub model: T::Model,
    /// The task, with whatever its hooks have kept.
    pub task: T,
    /// Why training stopped.
    pub stop_reason: StopReason,
    /// Where it stopped.
    pub progress: Progress,
    /// The last value of everything logged.
    pub metrics: Metrics,
    /// The step that the validation scores among them are from. With `validate_at_end` it is the last.
    pub validated_at: Option<u64>,
    /// This process's rank. Under `ddp` every rank returns from `fit`, and only rank 0 should print or write.
    pub rank: usize,
    /// The run folder, unless the run wrote nothing.
    pub run_dir: Option<PathBuf>,
    /// The checkpoint with the best monitored score, if one was saved.
    pub best_checkpoint: Option<PathBuf>,
    /// The checkpoint of the last step, if checkpoints are on.
    pub last_checkpoint: Option<PathBuf>,
}

impl<T: Task> Fitted<T> {
    /// Fails if a signal stopped the run, or it diverged. Either ends one `fit` and not the program, so a
    /// program that goes on to another should call this.
    pub fn uninterrupted(self) -> Result<Self> {
        match self.stop_reason {
            StopReason::Signal(number) => Err(Error::Signal(number)),
            StopReason::Diverged(path) => Err(Error::Anomaly {
                step: self.progress.global_step,
                what: format!("the value of `{path}`"),
            }),
            _ => Ok(self),
        }
    }
}

impl<'t, T: Task> Fit<'t, T> {
    pub(crate) fn start(trainer: &'t mut Trainer, task: T, data: &dyn AnyData) -> Result<Self> {
        Ok(Self {
            training: Some(Training::start(trainer, Box::new(Erased::new(task)), data)?),
            task: PhantomData,
        })
    }

    /// Runs one global batch with any validation, epoch end and checkpoint that follow it. It returns
    /// `false`, having run nothing, once training has stopped.
    pub fn step(&mut self) -> Result<bool> {
        let Some(training) = &mut self.training else { refuse!("this fit has already failed") };
        let has_stepped = training.run.ctx.stopped.is_none();
        if has_stepped {
            training.attempt(Training::step).inspect_err(|_| self.training = None)?;
        }
        Ok(has_stepped)
    }

    /// What a hook would see, between two steps. There is none after an error.
    pub fn context(&mut self) -> Option<&mut Context> {
        self.training.as_mut().map(|training| &mut training.run.ctx)
    }

    /// Ends the run where it stands. Every rank must call it after the same step.
    pub fn finish(mut self) -> Result<Fitted<T>> {
        let Some(mut training) = self.training.take() else { refuse!("this fit has already failed") };
        let stop_reason = training.attempt(Training::finish)?;
        let Run { task, ctx, .. } = training.run;
        let saved = |name| ctx.checkpoint_path(name).filter(|path| path.exists());
        let task: Box<dyn Any> = task;
        Ok(Fitted {
            model: ctx.model.for_evaluation().into_module(),
            task: task.downcast::<Erased<T>>().expect("the task keeps its type").task,
            stop_reason,
            best_checkpoint: saved(BEST),
            last_checkpoint: saved(LAST),
            validated_at: training.validated_at,
            rank: ctx.rank(),
            progress: ctx.progress,
            metrics: ctx.metrics,
            run_dir: ctx.run_dir,
        })
    }
}

impl<T> Drop for Fit<'_, T> {
    fn drop(&mut self) {
        if let Some(training) = &mut self.training {
            training.fail(&Error::Config("the fit was dropped before `finish` was called".to_owned()));
        }
    }
}

impl<'t> Training<'t> {
    fn start(trainer: &'t mut Trainer, mut task: Box<dyn AnyTask>, data: &dyn AnyData) -> Result<Self> {
        let accumulation = trainer.consult_planners(task.hooks())?;
        let plan = |trainer: &Trainer| {
            trainer.check_loaders(data, Stage::Validate)?;
            trainer.plan_with(accumulation.clone(), data).map(Some)
        };
        // Data that is already there can be refused before any process is launched.
        if data.is_built(Stage::Fit) && data.is_built(Stage::Validate) {
            plan(trainer)?;
        }
        let mesh = crate::strategy::connect(&trainer.strategy, trainer.topology, &trainer.options)?;
        // No sooner, so that a signal still ends the wait for a rank that never comes.
        let signals = trainer.options.enable_signal_handling.then(Signals::listen);
        let (run, checkpoint) = Run::start(trainer, mesh, task, Stage::Fit, data, Origin::Training, plan)?;
        let (feed, validation_feeds) = guard_own(|| run.training_feeds(data)).inspect_err(|error| {
            run.ctx.mesh.abort(error);
            warn_on(run.ctx.mesh.disconnect());
        })?;
        run.trainer.latest_fit = Some(run.ctx.run_dir.clone());
        let writes = run.ctx.options.enable_checkpointing && (run.ctx.mesh.is_first() || run.is_sharded());
        let device_queues = !run.ctx.lanes.iter().all(|lane| lane.processor.is_synchronous());
        let mut training = Self {
            feed,
            validation_feeds,
            step_values: Aggregator::default(),
            epoch_values: Aggregator::default(),
            writer: run.ctx.run_dir().filter(|_| writes).map(|dir| {
                let store =
                    Store::of_run(dir).with_lock(run.folder.as_ref().map(|folder| folder.lock.clone()));
                Writer::new(store, run.ctx.model.module().translation(), device_queues)
            }),
            signals,
            limits: run.ctx.options.limits(),
            clock_at_start: (run.trainer.clock)(),
            elapsed_before: Duration::ZERO,
            flags: Flags::default(),
            settings: Settings::new(),
            stop_requests: Vec::new(),
            divergence: Divergence::default(),
            validated: None,
            validated_at: None,
            unfinished: None,
            steps_begun: 0,
            run,
        };
        training.attempt(|training| training.begin(checkpoint))?;
        Ok(training)
    }

    fn begin(&mut self, checkpoint: Option<Checkpoint>) -> Result<()> {
        // Until the state is whole, an exception hook can save no more than weights.
        self.flags.is_mid_update = true;
        self.run.configure_optimizers()?;
        self.settings = self.describe_settings();
        self.warn_of_idle_options();
        hook!(self.run, setup)?;
        self.run.shard_optimizers()?;
        self.require_shared_folder()?;
        let is_resumed = checkpoint.is_some();
        if let Some(checkpoint) = checkpoint {
            self.resume(checkpoint)?;
        }
        let logged = self.run.ctx.progress.global_step.saturating_sub(self.unfinished.is_some().into());
        self.run.begin_recording_fit(logged)?;
        self.write_summary("running".into(), None)?;
        self.run.ctx.timeline.lap(Activity::Logging);
        hook!(self.run, on_fit_start)?;
        self.run.ctx.warn_of_unrepeated_overrides();
        self.divergence = Divergence::watch(&self.run.ctx)?;
        if let Some(unfinished) = self.unfinished.take() {
            let report = self.take_up(unfinished);
            return self.finish_step(&report);
        }
        let sanity_batches = self.run.ctx.options.num_sanity_val_steps;
        if !is_resumed && !self.validation_feeds.is_empty() && sanity_batches != Bound::Finite(0) {
            let (feeds, signals) = (&mut self.validation_feeds, self.signals.as_ref());
            self.run.evaluate(Stage::SanityCheck, feeds, sanity_batches.finite(), signals)?;
        }
        self.conclude()
    }

    fn resume(&mut self, mut checkpoint: Checkpoint) -> Result<()> {
        self.restore(&mut checkpoint)?;
        if self.run.ctx.mesh.is_first() {
            let step = self.run.ctx.progress.global_step;
            tracing::info!("resuming from {} at step {step}", checkpoint.path.display());
        }
        self.adopt(&checkpoint)
    }

    fn finish(&mut self) -> Result<StopReason> {
        self.run.ctx.stopped.get_or_insert_with(StopReason::by_the_caller);
        self.conclude()?;
        let reason = self.run.ctx.stopped.clone().expect("the run has stopped");
        self.wait_for_writer()?;
        self.run.ctx.mesh.barrier()?;
        self.run.ctx.timeline.lap(Activity::Checkpoint);
        self.flags.is_mid_update = true;
        hook!(self.run, on_fit_end)?;
        self.save_after_fit()?;

        self.run.record(self.stamp(), &self.run.ctx.metrics.fresh())?;
        let (status, in_summary) = match reason {
            StopReason::Signal(_) => (Status::Interrupted, None),
            StopReason::Diverged(_) => (Status::Failed, Some(json!("diverged"))),
            _ => (Status::Completed, None),
        };
        if in_summary.is_some() {
            self.run.warn(format_args!("the run has {reason}; its earlier checkpoints are kept"));
        }
        self.write_summary(in_summary.unwrap_or(json!(status)), Some(reason.to_string()))?;
        self.run.close_loggers(status)?;
        hook!(self.run, teardown)?;
        // A worker may wait in `disconnect` for a long time, and must stay killable there.
        self.signals = None;
        self.run.succeed()?;
        Ok(reason)
    }

    /// Runs a part of the fit, and ends the run if it fails.
    fn attempt<R>(&mut self, part: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let outcome = guard_own(|| part(self)).map_err(|error| memory::explain(error, &self.run.ctx));
        outcome.inspect_err(|error| self.fail(error))
    }

    fn fail(&mut self, error: &Error) {
        if self.run.has_ended {
            return;
        }
        self.run.ctx.stage = Stage::Fit;
        self.run.announce_failure(error);
        // A run that was refused must leave the folder as it found it.
        if self.run.is_recording {
            warn_on(guard_own(|| self.save_after_error()));
            warn_on(self.write_summary(json!(Status::Failed), Some(error.to_string())));
        }
        warn_on(self.wait_for_writer_alone());
        self.signals = None;
        self.run.end_in_failure();
    }
}

impl Run<'_> {
    fn training_feeds(&self, data: &dyn AnyData) -> Result<(Feed, Vec<Feed>)> {
        let ctx = &self.ctx;
        let devices = self.slice_devices(Stage::Fit);
        let loader = data.loaders(Stage::Fit)?.remove(0);
        let feed = Feed::new(loader, &ctx.options, Stage::Fit, (ctx.rank(), self.trainer.topology), devices)?;
        ctx.mesh.require_agreement(|| {
            let plan = ctx.plan.as_ref().map(|plan| plan.fingerprint()).unwrap_or_default();
            [("the training data".to_owned(), format!("{} ({plan})", feed.loader.size()))].into()
        })?;
        Ok((feed, self.evaluation_feeds(data, Stage::Validate)?))
    }

    /// Deals the optimizers' state out by what is frozen now.
    pub(super) fn shard_optimizers(&mut self) -> Result<()> {
        let (is_sharded, ctx) = (self.is_sharded(), &mut self.ctx);
        let ranks = (ctx.rank(), ctx.world_size());
        ctx.phases
            .iter_mut()
            .filter(|_| is_sharded)
            .try_for_each(|phase| phase.shard(ctx.model.layout(), ranks))
    }

    fn configure_optimizers(&mut self) -> Result<()> {
        let ctx = &mut self.ctx;
        let plan = ctx.plan.as_ref().expect("a fit has a plan");
        let optimization = guard_hook(
            || "configure_optimizers".to_owned(),
            || self.task.optimization(ctx.model.module(), plan),
        )?;
        ctx.phases = Phase::all(optimization, ctx.model.layout(), plan, &|settings| {
            ctx.lanes[0].processor.fused_adam(settings)
        })?;
        if ctx.options.precision.compute_dtype() == FloatDType::F16 {
            ctx.phases.iter_mut().for_each(|phase| phase.loss_scale = Some(LossScale::INITIAL));
        }
        ctx.mesh.require_agreement(|| {
            let optimizers: Vec<_> = ctx.phases.iter().map(Phase::outline).collect();
            BTreeMap::from([
                ("the optimizers".to_owned(), optimizers.join("; ")),
                ("what is frozen".to_owned(), format!("{:?}", ctx.model.layout().frozen_paths())),
            ])
        })
    }
}
