//! What a `fit` will do, worked out before any device opens.

use std::collections::BTreeMap;

use crate::data::Batching;
use crate::error::{Result, refuse};
use crate::options::{Batches, MOST_PARTS, Options, ValInterval};
use crate::{Bound, Progress, Span, Topology};

/// Batches in a step, from each epoch at which that changes.
pub(crate) type Accumulation = BTreeMap<u64, usize>;

/// The steps of a `fit`, from the options, the data and the topology. It is exactly what runs, unless
/// a stream ends or something stops the run early. A resumed run's plan counts the steps that were
/// taken, whatever their batch size was.
#[derive(Clone, Debug)]
pub struct Plan {
    topology: Topology,
    batching: Batching,
    accumulation: Accumulation,
    epochs: Bound,
    steps: Bound,
    budget: Option<Span>,
    validation: Validation,
    every_n_epochs: u64,
    start: Start,
}

/// Where the run begins or resumes.
#[derive(Clone, Copy, Debug, Default)]
struct Start {
    epoch: u64,
    position: u64,
    step_in_epoch: u64,
    /// The steps before it, as the earlier plans counted them.
    steps: u64,
}

#[derive(Clone, Debug)]
enum Validation {
    AtEpochEnd,
    EveryBatches(u64),
    Every(Span),
}

/// What a callback may change in the plan.
pub struct Planner<'a> {
    options: &'a Options,
    pub(crate) accumulation: Accumulation,
}

impl<'a> Planner<'a> {
    pub(crate) fn new(options: &'a Options) -> Self {
        let factor = if options.global_batch_size.is_some() { 1 } else { options.accumulate_grad_batches };
        Self { options, accumulation: [(0, factor)].into() }
    }

    /// The trainer's options.
    pub fn options(&self) -> &Options {
        self.options
    }

    /// Accumulates so many `batches` for each update, from `epoch` on.
    pub fn accumulate_from(&mut self, epoch: u64, batches: usize) -> Result<()> {
        if self.options.global_batch_size.is_some() || self.options.accumulate_grad_batches != 1 {
            refuse!(
                "an accumulation schedule contradicts accumulate_grad_batches and global_batch_size; use only one"
            );
        }
        if !(1..=MOST_PARTS).contains(&(batches as u64)) {
            refuse!(
                "accumulating {batches} batches from epoch {epoch} is out of range; give 1 to {MOST_PARTS}"
            );
        }
        self.accumulation.insert(epoch, batches);
        Ok(())
    }
}

impl Plan {
    pub(crate) fn new(
        options: &Options,
        topology: Topology,
        batching: Batching,
        accumulation: Accumulation,
    ) -> Result<Self> {
        let validation = match options.val_check_interval.clone() {
            None | Some(ValInterval::InEpoch(Batches::Fraction(1.0))) => Validation::AtEpochEnd,
            Some(ValInterval::Every(span)) => Validation::Every(span),
            Some(ValInterval::InEpoch(part)) => {
                Validation::EveryBatches(interval_in_batches(part, batching)?)
            }
        };
        let (mut epochs, mut steps) = (options.epoch_limit(), options.step_limit());
        match options.stop_after {
            Some(Span::Epochs(budget)) => epochs = epochs.min(budget.into()),
            Some(Span::Steps(budget)) => steps = steps.min(budget.into()),
            _ => {}
        }
        let every_n_epochs = options.check_val_every_n_epoch;
        let budget = options.stop_after.clone().or(options.max_time.clone());
        let start = Start::default();
        Ok(Self {
            topology,
            batching,
            accumulation,
            epochs,
            steps,
            budget,
            validation,
            every_n_epochs,
            start,
        })
    }

    /// The plan for a run that resumes at `progress`, where the earlier plan had counted these
    /// [`planned_steps`](Self::planned_steps).
    pub(crate) fn resumed(self, progress: &Progress, planned_steps: Option<u64>) -> Self {
        let Progress { epoch, position, step_in_epoch, global_step, .. } = *progress;
        let steps = planned_steps.or((!self.batching.is_stream).then_some(global_step));
        let start = steps.map(|steps| Start { epoch, position, step_in_epoch, steps });
        Self { start: start.unwrap_or_default(), ..self }
    }

    /// The steps up to `progress` by this plan. That is more than were taken if a stream ended early, and a resumed
    /// run's total must not change for that.
    pub(crate) fn planned_steps(&self, progress: &Progress) -> u64 {
        let done = if progress.epoch == self.start.epoch { self.start.step_in_epoch } else { 0 };
        self.steps_until(progress.epoch).map_or(progress.global_step, |steps| {
            steps.saturating_add(progress.step_in_epoch.saturating_sub(done))
        })
    }

    /// How the job's devices are grouped into processes.
    pub fn topology(&self) -> Topology {
        self.topology
    }

    /// The limit on epochs.
    pub fn max_epochs(&self) -> Bound {
        self.epochs
    }

    /// `stop_after`, or else `max_time`: what to spread [`cosine_over`](crate::Optimization::cosine_over) across
    /// when the number of steps cannot be known.
    pub fn budget(&self) -> Result<Span> {
        match &self.budget {
            Some(budget) => Ok(budget.clone()),
            None => refuse!("the task needs a budget; set stop_after, such as `1000000 tokens`, or max_time"),
        }
    }

    /// Batches in an epoch, unless the data is a stream with no limit.
    pub fn batches_in_epoch(&self) -> Option<u64> {
        self.batching.batches()
    }

    /// The items in one update in `epoch`. The epoch's last may have fewer.
    pub fn global_batch_size(&self, epoch: u64) -> u64 {
        self.batching.batch * self.batches_per_step(epoch) as u64
    }

    /// Optimizer steps in the whole of `epoch`, unless the data is a stream with no limit.
    pub fn steps_in_epoch(&self, epoch: u64) -> Option<u64> {
        let start = if epoch == self.start.epoch { self.start } else { Start::default() };
        Some(start.step_in_epoch.saturating_add(self.steps_from(epoch, start.position)?))
    }

    fn steps_from(&self, epoch: u64, position: u64) -> Option<u64> {
        let left = self.batching.starting_at(position).end?.saturating_sub(position);
        Some(left.div_ceil(self.global_batch_size(epoch)))
    }

    /// The steps before `epoch`, or before this attempt if that begins later.
    fn steps_until(&self, epoch: u64) -> Option<u64> {
        let Start { epoch: first, position, steps, .. } = self.start;
        let mut total = steps.saturating_add(self.steps_from(first, position)?);
        if epoch <= first {
            return Some(steps);
        }
        let changes = self.accumulation.keys().map(|&start| start.clamp(first + 1, epoch));
        for (start, end) in changes.clone().zip(changes.skip(1).chain([epoch])) {
            total = total.saturating_add(self.steps_from(start, 0)?.saturating_mul(end - start));
        }
        Some(total)
    }

    /// The position at which an epoch ends, unless the data is a stream with no limit.
    pub(crate) fn epoch_length(&self) -> Option<u64> {
        self.batching.end
    }

    /// Optimizer steps in the whole run, under the limits on steps and epochs. It is `None` for a
    /// stream that only a number of epochs limits.
    pub fn total_steps(&self) -> Option<Bound> {
        let Bound::Finite(epochs) = self.epochs else { return Some(self.steps) };
        match self.steps_until(epochs) {
            Some(total) => Some(self.steps.min(total.into())),
            None => self.steps.finite().map(Bound::Finite),
        }
    }

    /// Lightning's name for [`total_steps`](Self::total_steps), and like Lightning it fails when
    /// accumulation changes between epochs.
    pub fn estimated_stepping_batches(&self) -> Result<Bound> {
        if self.accumulation.values().any(|&batches| batches != self.batches_per_step(0)) {
            refuse!(
                "estimated_stepping_batches cannot be computed with different accumulation factors in different \
                 epochs; use the plan's per-epoch counts, `steps_in_epoch` or `total_steps`, which are exact"
            );
        }
        match self.total_steps() {
            Some(steps) => Ok(steps),
            None => refuse!(
                "estimated_stepping_batches is unknown for a stream; set max_steps or limit_train_batches"
            ),
        }
    }

    /// The most training items that a process takes at once.
    pub(crate) fn items_at_once(&self) -> u64 {
        self.batching.batch.div_ceil((self.topology.batches() * self.batching.rounds) as u64)
    }

    pub(crate) fn batches_per_step(&self, epoch: u64) -> usize {
        *self.accumulation.range(..=epoch).next_back().expect("epoch 0 has a factor").1
    }

    /// Whether validation follows the step from `before` to `after`, whose epoch has not yet advanced.
    pub(crate) fn validates(&self, before: &Progress, after: &Progress, ends_epoch: bool) -> bool {
        let is_chosen_epoch = (before.epoch + 1).is_multiple_of(self.every_n_epochs);
        let batches = |progress: &Progress| progress.position.div_ceil(self.batching.batch);
        match &self.validation {
            Validation::AtEpochEnd => is_chosen_epoch && ends_epoch,
            Validation::EveryBatches(n) => is_chosen_epoch && batches(after) / n > batches(before) / n,
            Validation::Every(Span::Epochs(n)) => ends_epoch && (before.epoch + 1).is_multiple_of(*n),
            Validation::Every(span) => after.crossed(span, before),
        }
    }

    /// What all ranks must agree on.
    pub(crate) fn fingerprint(&self) -> String {
        format!("{:?}, accumulating {:?}", self.batching, self.accumulation)
    }
}

fn interval_in_batches(part: Batches, batching: Batching) -> Result<u64> {
    match (part, batching.batches()) {
        (Batches::Fraction(fraction), Some(batches)) => Ok(((batches as f64 * fraction) as u64).max(1)),
        (Batches::Count(count), Some(batches)) if count > batches => refuse!(
            "val_check_interval = {count} is more than the {batches} batches of an epoch; \
             lower it, or write `{count} steps` to count across epochs"
        ),
        _ => batching.count("val_check_interval", part),
    }
}
