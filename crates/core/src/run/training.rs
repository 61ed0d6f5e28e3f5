//! The training loop. Every strategy and accelerator runs this one.

use std::time::Duration;

use super::divergence::Divergence;
use super::gradients::{Outcome, Tally};
use super::signals::Signals;
use super::validation::Validated;
use super::{Run, Settings, UnfinishedStep, hook, sharding};
use crate::checkpoint::Writer;
use crate::data::{Feed, LocalBatch};
use crate::error::{Error, Result, refuse};
use crate::logger::Stamp;
use crate::metrics::Aggregator;
use crate::options::ValInterval;
use crate::requests::StopRequest;
use crate::seed::{self, Purpose};
use crate::{Activity, Plan, Span, StepReport, Tensors, optim};

pub(super) struct Training<'t> {
    pub(super) run: Run<'t>,
    pub(super) feed: Feed,
    pub(super) validation_feeds: Vec<Feed>,
    pub(super) step_values: Aggregator,
    pub(super) epoch_values: Aggregator,
    pub(super) writer: Option<Writer>,
    pub(super) signals: Option<Signals>,
    pub(super) limits: Vec<Span>,
    pub(super) clock_at_start: Duration,
    pub(super) elapsed_before: Duration,
    pub(super) flags: Flags,
    pub(super) settings: Settings,
    pub(super) stop_requests: Vec<StopRequest>,
    pub(super) divergence: Divergence,
    pub(super) validated: Option<Validated>,
    /// The last step that validated.
    pub(super) validated_at: Option<u64>,
    pub(super) unfinished: Option<UnfinishedStep>,
    /// Since the run began or resumed.
    pub(super) steps_begun: u64,
}

#[derive(Default)]
pub(super) struct Flags {
    /// `on_train_epoch_start` has run for this epoch, perhaps before a resume.
    pub(super) epoch_has_started: bool,
    pub(super) feed_is_open: bool,
    pub(super) has_validated: bool,
    has_warned_of_divergence: bool,
    has_warned_of_rate: bool,
    /// The step has changed the run's state and has not finished.
    pub(super) is_mid_update: bool,
    /// `checkpoints/last` holds the run as it stands.
    pub(super) is_saved: bool,
}

impl Training<'_> {
    /// Runs one global batch, and everything that falls due after it.
    pub(super) fn step(&mut self) -> Result<()> {
        let Some(mut draw) = self.next_draw()? else { return self.conclude() };
        let ctx = &mut self.run.ctx;
        self.steps_begun += 1;
        ctx.rebalance(self.steps_begun);
        let mut report = StepReport { before: ctx.progress.clone(), ..StepReport::default() };
        ctx.is_log_step = (ctx.progress.global_step + 1).is_multiple_of(ctx.options.log_every_n_steps);
        self.step_values.clear();
        hook!(self.run, on_train_batch_start)?;

        let mut tally = Tally::default();
        for phase in 0..self.run.ctx.phases.len() {
            self.run.ctx.phase = phase;
            let Outcome { gradients, tally: latest, losses } = self.compute_gradients(&mut draw)?;
            if phase == 0 {
                report.losses = losses;
            }
            if let Some(gradients) = gradients {
                self.update(gradients, &report)?;
                report.updated = true;
            }
            tally = latest.after(tally);
        }

        self.count(&draw, tally, &mut report)?;
        self.read_logged_values(&report)?;
        hook!(self.run, on_train_batch_end, &report)?;
        self.finish_step(&report)
    }

    /// The part of a step after training, which a resumed run may have to begin with.
    pub(super) fn finish_step(&mut self, report: &StepReport) -> Result<()> {
        if report.validates && !self.validate_step(report)? {
            return self.conclude();
        }
        if report.ends_epoch {
            self.end_epoch()?;
        }
        self.judge_scores(report)?;
        self.record_step(report)?;
        self.conclude()
    }

    pub(super) fn plan(&self) -> &Plan {
        self.run.ctx.plan.as_ref().expect("a fit has a plan")
    }

    /// The last step that was taken.
    pub(super) fn stamp(&self) -> Stamp {
        let progress = &self.run.ctx.progress;
        Stamp::new(
            progress.global_step,
            progress.epoch.saturating_sub(u64::from(progress.step_in_epoch == 0)),
        )
    }

    /// There is no draw if a resumed run's options have moved the epoch's end to before its position.
    fn next_draw(&mut self) -> Result<Option<LocalBatch>> {
        if !self.flags.epoch_has_started {
            hook!(self.run, on_train_epoch_start)?;
            self.flags.epoch_has_started = true;
        }
        let (epoch, position) = (self.run.ctx.progress.epoch, self.run.ctx.progress.position);
        let is_opening = !std::mem::replace(&mut self.flags.feed_is_open, true);
        if is_opening {
            self.feed.open(epoch, position, self.plan().batches_per_step(epoch), None)?;
        }
        let draw = self.feed.next()?;
        self.run.ctx.timeline.lap(Activity::Data);
        if is_opening && !self.run.ctx.mesh.any(draw.has_more || draw.items() > 0)? {
            if position == 0 {
                refuse!(
                    "the training stream has no batch in epoch {epoch}; give it items, from its start in every epoch"
                );
            }
            self.end_epoch()?;
            let ctx = &self.run.ctx;
            return self
                .run
                .record(Stamp::new(ctx.progress.global_step, epoch), &ctx.metrics.fresh())
                .map(|()| None);
        }
        Ok(Some(draw))
    }

    fn update(&mut self, mut gradients: Tensors, report: &StepReport) -> Result<()> {
        self.detect_anomaly(Some(&gradients), report)?;
        hook!(self.run, on_before_optimizer_step, &mut gradients)?;
        self.warn_of_zero_rate();
        self.flags.is_mid_update = true;
        let ctx = &mut self.run.ctx;
        optim::clip(ctx, &mut gradients)?;
        let own_share = gradients.is_remote.is_some().then(|| gradients.indices().collect());
        let (phase, model, options, progress) =
            (&mut ctx.phases[ctx.phase], &mut ctx.model, &ctx.options, &ctx.progress);
        // Every rank has the same seed, or the replicas would drift apart.
        let seed = (options.stochastic_rounding && !ctx.lanes[0].rounds_stochastically).then(|| {
            seed::derive(options.seed, Purpose::Rounding, &[progress.global_step, ctx.phase as u64])
        });
        ctx.lanes[0].update(|| {
            let _turn = seed.map(|_| seed::lock_generator());
            phase.update(model, gradients, progress, seed);
        });
        ctx.timeline.lap(Activity::Optimizer);
        if let Some(updated) = own_share {
            sharding::gather(ctx, updated)?;
            ctx.timeline.lap(Activity::Reduction);
        }
        self.detect_anomaly(None, report)?;
        hook!(self.run, on_after_optimizer_step)
    }

    fn warn_of_zero_rate(&mut self) {
        let ctx = &mut self.run.ctx;
        if !self.flags.has_warned_of_rate && ctx.phases[ctx.phase].has_run_down(&ctx.progress) {
            self.flags.has_warned_of_rate = true;
            let step = ctx.progress.global_step + 1;
            self.run.warn(format_args!(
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
        let what =
            match (ctx.weights().first_non_finite(), gradients.and_then(Tensors::first_non_finite), loss) {
                (Some(path), ..) => format!("the value of `{path}`"),
                (_, Some(path), Some(loss)) => format!("the gradient of `{path}`, from a loss of {loss},"),
                (_, Some(path), None) => format!("the gradient of `{path}`"),
                (_, _, Some(loss)) => format!("the loss, {loss},"),
                _ => return Ok(()),
            };
        Err(Error::Anomaly { step: ctx.progress.global_step + 1, what })
    }

    /// Moves the progress past the step, and works out what falls due.
    fn count(&mut self, draw: &LocalBatch, tally: Tally, report: &mut StepReport) -> Result<()> {
        (self.flags.is_mid_update, self.flags.is_saved) = (true, false);
        let ctx = &mut self.run.ctx;
        ctx.lanes.iter().try_for_each(|lane| lane.processor.end_step()).map_err(Error::Device)?;
        let progress = &mut ctx.progress;
        progress.global_step += 1;
        progress.step_in_epoch += 1;
        progress.position = draw.positions.end;
        progress.items += tally.items;
        progress.elapsed = tally.elapsed;
        for (name, amount) in tally.counts {
            let total = progress.counters.entry(name).or_default();
            *total = total.saturating_add(amount);
        }
        report.ends_epoch = !tally.has_more;
        report.validates = !self.validation_feeds.is_empty()
            && self.plan().validates(&report.before, &self.run.ctx.progress, report.ends_epoch);
        if report.updated { self.require_counters() } else { Ok(()) }
    }

    fn require_counters(&self) -> Result<()> {
        let ctx = &self.run.ctx;
        let interval = match &ctx.options.val_check_interval {
            Some(ValInterval::Every(span)) => Some(span),
            _ => None,
        };
        let budgets = ctx.phases.iter().flat_map(|phase| &phase.budgets);
        self.limits.iter().chain(interval).chain(budgets).try_for_each(|span| ctx.progress.require_unit(span))
    }

    /// The only place where training waits for the device.
    fn read_logged_values(&mut self, report: &StepReport) -> Result<()> {
        let ctx = &mut self.run.ctx;
        ctx.is_log_step |= report.validates
            || report.ends_epoch
            || self.limits.iter().any(|span| ctx.progress.reached(span));
        if ctx.is_log_step {
            self.epoch_values.read()?;
            self.step_values
                .compute(&ctx.mesh)?
                .iter()
                .for_each(|(name, &value)| ctx.metrics.set(name, value));
        } else {
            self.epoch_values.read_if_full()?;
        }
        ctx.timeline.lap(Activity::Logging);
        Ok(())
    }

    fn end_epoch(&mut self) -> Result<()> {
        let ctx = &mut self.run.ctx;
        self.epoch_values.compute(&ctx.mesh)?.iter().for_each(|(name, &value)| ctx.metrics.set(name, value));
        hook!(self.run, on_train_epoch_end)?;
        let progress = &mut self.run.ctx.progress;
        (progress.epoch, progress.step_in_epoch, progress.position) = (progress.epoch + 1, 0, 0);
        (self.flags.epoch_has_started, self.flags.feed_is_open, self.flags.is_saved) = (false, false, false);
        Ok(())
    }

    fn judge_scores(&mut self, report: &StepReport) -> Result<()> {
        let ctx = &mut self.run.ctx;
        if ctx.is_log_step
            && (self.flags.has_validated || (self.validation_feeds.is_empty() && report.updated))
        {
            ctx.metrics.close_names(self.epoch_values.names());
        }
        let has_validated_anew = self.validated_at > ctx.progress.global_step.checked_sub(self.steps_begun);
        if report.ends_epoch && (has_validated_anew || self.validation_feeds.is_empty()) {
            ctx.metrics.expect_inherited();
        }
        if report.validates || report.ends_epoch {
            let metrics = ctx.metrics.of_first_rank(&ctx.mesh)?;
            ctx.phases.iter_mut().try_for_each(|phase| phase.observe(&metrics))?;
        }
        hook!(self.run, on_step_end, report)
    }

    fn record_step(&mut self, report: &StepReport) -> Result<()> {
        let ctx = &mut self.run.ctx;
        let (step, values) = (ctx.progress.global_step, ctx.metrics.fresh());
        let non_finite = values.iter().find(|(_, value)| !value.is_finite());
        ctx.requests.may_have_diverged = non_finite.is_some();
        if let Some((name, value)) = non_finite
            && ctx.mesh.is_first()
            && !std::mem::replace(&mut self.flags.has_warned_of_divergence, true)
        {
            tracing::warn!(
                "`{name}` is {value} at step {step}; if the run has diverged, detect_anomaly finds where"
            );
        }
        self.run.record(Stamp::new(step, report.before.epoch), &values)
    }
}
