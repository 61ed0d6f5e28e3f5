//! The training loop. Every strategy and accelerator runs this one.

mod gradients;
mod idle_options;
mod joining;
mod lifecycle;
mod restoring;
mod saving;
mod settings;
mod stopping;
mod update;
mod updates;
mod validation;

use std::collections::BTreeSet;
use std::time::Duration;

use gradients::StepCounts;
use update::SKIPPED_UPDATES;
use validation::Validated;

use super::Run;
use super::hooks::hook;
use super::signals::Signals;
use crate::checkpoint::{Settings, UnfinishedStep, Writer};
use crate::data::{Feed, LocalBatch, SKIPPED_ITEMS};
use crate::engine::{self, Divergence};
use crate::error::{Result, refuse};
use crate::logger::Stamp;
use crate::metrics::Aggregator;
use crate::options::ValInterval;
use crate::requests::StopRequest;
use crate::{Activity, Plan, Span, StepReport};

const MOST_CORRUPT_AT_START: u64 = 1000;

pub(super) struct Training<'t> {
    pub(super) run: Run<'t>,
    feed: Feed,
    validation_feeds: Vec<Feed>,
    /// What the steps have logged in this step, and with `per_epoch` in this epoch.
    step_values: Aggregator,
    epoch_values: Aggregator,
    writer: Option<Writer>,
    signals: Option<Signals>,
    limits: Vec<Span>,
    clock_at_start: Duration,
    elapsed_before: Duration,
    flags: Flags,
    settings: Settings,
    stop_requests: Vec<StopRequest>,
    divergence: Divergence,
    validated: Option<Validated>,
    /// The last step that validated.
    pub(super) validated_at: Option<u64>,
    unfinished: Option<UnfinishedStep>,
    /// Since the run began or resumed.
    steps_begun: u64,
    unused_phases: BTreeSet<usize>,
}

#[derive(Default)]
struct Flags {
    /// `on_train_epoch_start` has run for this epoch, perhaps before a resume.
    epoch_has_started: bool,
    feed_is_open: bool,
    has_validated: bool,
    has_warned_of_divergence: bool,
    has_warned_of_rate: bool,
    /// The step has begun to change the run's state, so a checkpoint taken now could not be resumed.
    is_mid_update: bool,
    /// `checkpoints/last` holds the run as it stands.
    is_saved: bool,
    /// All ranks have started a save, and have not waited for it yet.
    is_writing: bool,
    /// Processes wait to be admitted before the next step.
    has_joiners: bool,
}

impl Training<'_> {
    /// Runs one global batch, and everything that falls due after it.
    pub(super) fn step(&mut self) -> Result<()> {
        // The others have admitted it at just this point.
        self.run.mesh().finish_joining();
        if std::mem::take(&mut self.flags.has_joiners) {
            self.admit()?;
        }
        let Some(mut batch) = self.next_batch()? else { return self.stop_or_save() };
        let ctx = &mut self.run.ctx;
        self.steps_begun += 1;
        ctx.engine.begin_step(self.steps_begun);
        let mut report = StepReport { before: ctx.progress.clone(), ..StepReport::default() };
        ctx.is_log_step = (ctx.progress.global_step + 1).is_multiple_of(ctx.options.log_every_n_steps);
        self.step_values.clear();
        hook!(self.run, on_train_batch_start)?;

        let counts = self.run_updates(&mut batch, &mut report)?;
        self.advance(&batch, counts, &mut report)?;
        self.read_logged_values(&report)?;
        hook!(self.run, on_train_batch_end, &report)?;
        self.finish_step(&report)
    }

    /// The part of a step after the update. A run that was stopped during validation resumes here.
    fn finish_step(&mut self, report: &StepReport) -> Result<()> {
        if report.validates && !self.validate_step(report)? {
            return self.stop_or_save();
        }
        if report.ends_epoch {
            self.end_epoch()?;
        }
        self.observe_scores(report)?;
        self.record_step(report)?;
        self.stop_or_save()
    }

    fn plan(&self) -> &Plan {
        self.run.ctx.plan.as_ref().expect("a fit has a plan")
    }

    /// The step and epoch to log at, which are those of the last step taken.
    fn stamp(&self) -> Stamp {
        let progress = &self.run.ctx.progress;
        Stamp::new(
            progress.global_step,
            progress.epoch.saturating_sub(u64::from(progress.step_in_epoch == 0)),
        )
    }

    /// There is none if a resumed run's options end the epoch before the position that it has reached.
    fn next_batch(&mut self) -> Result<Option<LocalBatch>> {
        if !self.flags.epoch_has_started {
            hook!(self.run, on_train_epoch_start)?;
            self.flags.epoch_has_started = true;
        }
        let (epoch, position) = (self.run.ctx.progress.epoch, self.run.ctx.progress.position);
        let is_opening = !std::mem::replace(&mut self.flags.feed_is_open, true);
        if is_opening {
            self.feed.reassign(self.run.ctx.engine.share());
            self.feed.open(epoch, position, self.plan().batches_per_step(epoch), None)?;
        }
        let mut batch = self.feed.next()?;
        self.run.ctx.lap(Activity::Data);
        let has_items = |it: &mut Self, batch: &mut LocalBatch| {
            it.run.mesh().any(batch.has_more || batch.items() + batch.skipped > 0)
        };
        if is_opening && !self.with_batch(&mut batch, has_items)? {
            if position == 0 {
                refuse!(
                    "the training stream has no batch in epoch {epoch}; give it items, from its start in every epoch"
                );
            }
            self.end_epoch()?;
            self.record(Stamp::new(self.run.ctx.progress.global_step, epoch))?;
            return Ok(None);
        }
        Ok(Some(batch))
    }

    fn with_batch<T>(
        &mut self,
        batch: &mut LocalBatch,
        work: impl FnMut(&mut Self, &mut LocalBatch) -> Result<T>,
    ) -> Result<T> {
        engine::with_batch(self, |it| (&it.run.ctx.engine, &mut it.feed), batch, work)
    }

    /// Moves the progress past the step, and works out what falls due.
    fn advance(&mut self, batch: &LocalBatch, counts: StepCounts, report: &mut StepReport) -> Result<()> {
        (self.flags.is_mid_update, self.flags.is_saved) = (true, false);
        let ctx = &mut self.run.ctx;
        ctx.engine.end_step()?;
        let progress = &mut ctx.progress;
        progress.global_step += 1;
        progress.step_in_epoch += 1;
        progress.position = batch.positions.end;
        progress.items += counts.items;
        progress.elapsed = counts.elapsed;
        let skipped = self.feed.loader.skips_corrupt.then(|| (SKIPPED_ITEMS.to_owned(), counts.skipped));
        for (name, amount) in counts.counters.into_iter().chain(skipped) {
            let total = progress.counters.entry(name).or_default();
            *total = total.saturating_add(amount);
        }
        report.ends_epoch = !counts.has_more;
        report.validates = !self.validation_feeds.is_empty()
            && self.plan().validates(&report.before, &self.run.ctx.progress, report.ends_epoch);
        self.require_items(report)?;
        report.has_all_names = report.updated && self.unused_phases.is_empty();
        if report.has_all_names { self.require_counters() } else { Ok(()) }
    }

    /// If every item is corrupt, the program is at fault, and the run would succeed without training.
    fn require_items(&self, report: &StepReport) -> Result<()> {
        let progress = &self.run.ctx.progress;
        let skipped = progress.counter(SKIPPED_ITEMS).unwrap_or(0);
        if progress.items == 0 && (skipped >= MOST_CORRUPT_AT_START || (skipped > 0 && report.ends_epoch)) {
            refuse!("the first {skipped} training items are all corrupt; the warnings above say why");
        }
        Ok(())
    }

    /// A limit, interval or budget in a unit that no step counts would never be reached.
    fn require_counters(&self) -> Result<()> {
        let ctx = &self.run.ctx;
        let interval = match &ctx.options.val_check_interval {
            Some(ValInterval::Every(span)) => Some(span),
            _ => None,
        };
        let budgets = ctx.engine.phases.iter().flat_map(|phase| &phase.budgets);
        self.limits.iter().chain(interval).chain(budgets).try_for_each(|span| ctx.progress.require_unit(span))
    }

    /// At a log step, reads the logged values, which waits for the device.
    fn read_logged_values(&mut self, report: &StepReport) -> Result<()> {
        let ctx = &mut self.run.ctx;
        ctx.is_log_step |= report.validates
            || report.ends_epoch
            || self.limits.iter().any(|span| ctx.progress.reached(span));
        if ctx.is_log_step {
            for name in [SKIPPED_ITEMS, SKIPPED_UPDATES] {
                ctx.progress.counter(name).into_iter().for_each(|total| ctx.metrics.set(name, total as f64));
            }
            self.epoch_values.read()?;
            self.step_values
                .compute(&ctx.engine.mesh)?
                .iter()
                .for_each(|(name, &value)| ctx.metrics.set(name, value));
        } else {
            self.epoch_values.read_if_full()?;
        }
        ctx.lap(Activity::Logging);
        Ok(())
    }

    fn end_epoch(&mut self) -> Result<()> {
        let ctx = &mut self.run.ctx;
        self.epoch_values
            .compute(&ctx.engine.mesh)?
            .iter()
            .for_each(|(name, &value)| ctx.metrics.set(name, value));
        hook!(self.run, on_train_epoch_end)?;
        let progress = &mut self.run.ctx.progress;
        (progress.epoch, progress.step_in_epoch, progress.position) = (progress.epoch + 1, 0, 0);
        (self.flags.epoch_has_started, self.flags.feed_is_open, self.flags.is_saved) = (false, false, false);
        Ok(())
    }

    /// Shows the scores to the schedules and to `on_step_end`.
    fn observe_scores(&mut self, report: &StepReport) -> Result<()> {
        let ctx = &mut self.run.ctx;
        if ctx.is_log_step
            && (self.flags.has_validated || (self.validation_feeds.is_empty() && report.has_all_names))
        {
            ctx.metrics.mark_names_complete(self.epoch_values.names());
        }
        let has_validated_anew = self.validated_at > ctx.progress.global_step.checked_sub(self.steps_begun);
        if report.ends_epoch && (has_validated_anew || self.validation_feeds.is_empty()) {
            ctx.metrics.expect_inherited();
        }
        if report.validates || report.ends_epoch {
            let metrics = ctx.metrics.of_first_rank(&ctx.engine.mesh)?;
            ctx.engine.phases.iter_mut().try_for_each(|phase| phase.observe(&metrics))?;
        }
        hook!(self.run, on_step_end, report)
    }

    fn record_step(&mut self, report: &StepReport) -> Result<()> {
        let ctx = &mut self.run.ctx;
        let (step, values) = (ctx.progress.global_step, ctx.metrics.fresh());
        let non_finite = values.iter().find(|(_, value)| !value.is_finite());
        ctx.requests.may_have_diverged = non_finite.is_some();
        if let Some((name, value)) = non_finite
            && ctx.is_global_zero()
            && !std::mem::replace(&mut self.flags.has_warned_of_divergence, true)
        {
            tracing::warn!(
                "`{name}` is {value} at step {step}; if the run has diverged, detect_anomaly finds where"
            );
        }
        self.run.recorder.record(ctx, Stamp::new(step, report.before.epoch), &values)
    }

    /// Records the metrics that got a value in this step.
    fn record(&mut self, at: Stamp) -> Result<()> {
        let values = self.run.ctx.metrics.fresh();
        self.run.recorder.record(&mut self.run.ctx, at, &values)
    }
}
