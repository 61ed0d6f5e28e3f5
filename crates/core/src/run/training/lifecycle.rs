//! How a `fit` starts, finishes and fails, around the loop.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::{Flags, Training};
use crate::checkpoint::{Checkpoint, Settings, Storage, Writer, Writers, storage_for_shards};
use crate::data::AnyData;
use crate::engine::{Divergence, Origin};
use crate::error::{Error, Result, guard_own, refuse};
use crate::fs::is_address;
use crate::logger::Status;
use crate::metrics::Aggregator;
use crate::run::evaluation::Evaluator;
use crate::run::hooks::{hook, plan_accumulation};
use crate::run::signals::Signals;
use crate::run::{Components, Config, Run, abort_on_error, memory, warn_on};
use crate::task::TaskWithHooks;
use crate::{Activity, Bound, Stage, StopReason};

impl<'t> Training<'t> {
    pub(in crate::run) fn start(
        components: &'t mut Components,
        mut task: Box<dyn TaskWithHooks>,
        data: &dyn AnyData,
    ) -> Result<Self> {
        let config = &components.config;
        let accumulation = plan_accumulation(&config.options, task.hooks(), &mut components.callbacks)?;
        let plan = |config: &Config| {
            config.check_loaders(data, Stage::Validate)?;
            config.plan(accumulation.clone(), data).map(Some)
        };
        // Data that is already built can be refused before any process is launched.
        if data.is_built(Stage::Fit) && data.is_built(Stage::Validate) {
            plan(config)?;
        }
        let mesh = config.connect()?;
        // Only after connecting, so that a signal still ends the wait for a rank that never comes.
        let signals = config.options.enable_signal_handling.then(Signals::listen);
        let (run, checkpoint) =
            Run::start(components, &mesh, task, Stage::Fit, data, Origin::Training, plan)?;
        let (feed, validation_feeds, writer) = abort_on_error(&mesh, || {
            Ok((
                run.training_feed(data)?,
                run.evaluation_feeds(data, Stage::Validate)?,
                checkpoint_writer(&run)?,
            ))
        })?;
        *run.latest_fit = Some(run.ctx.run_address().map(Path::to_owned));
        let mut training = Self {
            feed,
            validation_feeds,
            step_values: Aggregator::default(),
            epoch_values: Aggregator::default(),
            writer,
            signals,
            limits: run.ctx.options.limits(),
            clock_at_start: (run.config.clock)(),
            elapsed_before: Duration::ZERO,
            flags: Flags::default(),
            settings: Settings::new(),
            stop_requests: Vec::new(),
            divergence: Divergence::default(),
            validated: None,
            validated_at: None,
            unfinished: None,
            steps_begun: 0,
            unused_phases: BTreeSet::new(),
            run,
        };
        training.attempt(|training| training.begin(checkpoint))?;
        Ok(training)
    }

    /// Everything from `configure_optimizers` to the sanity check.
    fn begin(&mut self, checkpoint: Option<Checkpoint>) -> Result<()> {
        // Until the state is complete, an exception hook can save only weights.
        self.flags.is_mid_update = true;
        let ctx = &mut self.run.ctx;
        ctx.engine
            .configure_optimizers(self.run.hooks.task(), ctx.plan.as_ref().expect("a fit has a plan"))?;
        self.unused_phases = (0..ctx.engine.phases.len()).collect();
        self.settings = self.describe_settings();
        self.warn_of_idle_options();
        hook!(self.run, setup)?;
        let ctx = &mut self.run.ctx;
        ctx.engine.prepare_sync(&ctx.progress)?;
        if let (Some(writer), Some(dir)) = (&self.writer, ctx.run_address()) {
            writer.require_shared_folder(dir)?;
        }
        let is_resumed = checkpoint.is_some();
        if let Some(checkpoint) = checkpoint {
            self.resume(checkpoint)?;
        }
        let logged = self.run.ctx.progress.global_step.saturating_sub(self.unfinished.is_some().into());
        self.run.recorder.open_for_fit(self.run.config, logged)?;
        self.write_summary("running".into(), None)?;
        self.run.ctx.lap(Activity::Logging);
        hook!(self.run, on_fit_start)?;
        let ctx = &self.run.ctx;
        if ctx.is_global_zero() {
            ctx.overrides.warn_of_unrepeated();
        }
        self.divergence = Divergence::new(&ctx.engine, ctx.progress.global_step)?;
        if self.run.mesh().is_joining() {
            self.flags.is_mid_update = false;
            return Ok(());
        }
        if let Some(unfinished) = self.unfinished.take() {
            let report = self.restore_unfinished(unfinished);
            return self.finish_step(&report);
        }
        let sanity_batches = self.run.ctx.options.num_sanity_val_steps;
        if !is_resumed && !self.validation_feeds.is_empty() && sanity_batches != Bound::Finite(0) {
            let (feeds, signals) = (&mut self.validation_feeds, self.signals.as_ref());
            Evaluator::of(&mut self.run).run(Stage::SanityCheck, feeds, sanity_batches.finite(), signals)?;
        }
        self.stop_or_save()
    }

    /// For a run in a bucket it also returns the names of its checkpoints, since only rank 0 may have access.
    pub(in crate::run) fn finish(&mut self) -> Result<(StopReason, Option<Vec<String>>)> {
        if self.run.mesh().is_joining() {
            refuse!("this process has joined a job that goes on, so it cannot finish before its first step");
        }
        self.run.ctx.stopped.get_or_insert_with(StopReason::by_the_caller);
        self.stop_or_save()?;
        let reason = self.run.ctx.stopped.clone().expect("the run has stopped");
        self.wait_for_writer()?;
        self.run.mesh().barrier()?;
        self.run.ctx.lap(Activity::Checkpoint);
        self.announce_saves()?;
        self.flags.is_mid_update = true;
        hook!(self.run, on_fit_end)?;
        self.save_after_fit()?;

        self.record(self.stamp())?;
        let (status, in_summary) = match reason {
            StopReason::Signal(_) => (Status::Interrupted, json!(Status::Interrupted)),
            StopReason::Diverged(_) => {
                self.run.mesh().warn(format_args!("the run has {reason}; its earlier checkpoints are kept"));
                (Status::Failed, json!("diverged"))
            }
            _ => (Status::Completed, json!(Status::Completed)),
        };
        self.write_summary(in_summary, Some(reason.to_string()))?;
        self.run.recorder.close(status)?;
        hook!(self.run, teardown)?;
        self.run.ctx.engine.gather_result()?;
        let names = || self.run.recorder.folder.as_ref().map(|folder| folder.storage().list());
        let in_bucket = if self.run.ctx.run_address().is_some_and(is_address) {
            self.run.mesh().broadcast(names())?
        } else {
            None
        };
        // A worker may wait in `disconnect` for a long time, and must stay killable there.
        self.signals = None;
        self.run.succeed()?;
        Ok((reason, in_bucket))
    }

    /// Runs a part of the fit, and ends the run if it fails.
    pub(in crate::run) fn attempt<R>(&mut self, part: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let outcome = guard_own(|| part(self)).map_err(|error| memory::explain(error, &self.run.ctx));
        outcome.inspect_err(|error| self.fail(error))
    }

    pub(in crate::run) fn fail(&mut self, error: &Error) {
        if self.run.has_ended {
            return;
        }
        self.run.ctx.stage = Stage::Fit;
        self.run.announce_failure(error);
        // A run that was refused must leave the folder as it found it.
        if self.run.recorder.is_open {
            warn_on(guard_own(|| self.save_after_error()));
            warn_on(self.write_summary(json!(Status::Failed), Some(error.to_string())));
        }
        warn_on(self.wait_for_writer_alone());
        warn_on(self.announce_saves());
        self.signals = None;
        self.run.end_in_failure();
    }

    fn write_summary(&self, status: serde_json::Value, reason: Option<String>) -> Result<()> {
        self.run.recorder.write_summary(&self.run.ctx, status, reason, self.validated_at)
    }
}

/// There is none on a rank that writes nothing.
fn checkpoint_writer(Run { ctx, recorder, .. }: &Run) -> Result<Option<Writer>> {
    let (engine, writers) = (&ctx.engine, ctx.engine.checkpoint_writers());
    let writes = ctx.options.enable_checkpointing && (ctx.is_global_zero() || writers != Writers::FirstRank);
    let Some(run) = ctx.run_address().filter(|_| writes) else { return Ok(None) };
    let storage: Arc<dyn Storage> = match &recorder.folder {
        Some(folder) => folder.storage(),
        None => storage_for_shards(run)?,
    };
    let device_queues = !engine.devices.iter().all(|device| device.processor.is_synchronous());
    Ok(Some(Writer::new(
        storage,
        engine.mesh.clone(),
        writers,
        engine.model.module().translation(),
        device_queues,
    )))
}
