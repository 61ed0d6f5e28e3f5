//! The loop's part in one phase's gradient: the hooks between the engine's passes, and what the steps log and count.

use std::collections::BTreeMap;
use std::time::Duration;

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::Training;
use crate::comm::Mesh;
use crate::data::LocalBatch;
use crate::engine::{Accumulator, Engine, Inputs, WeightedLoss};
use crate::error::{Result, guard_own};
use crate::metrics::{Aggregator, Parts};
use crate::run::hooks::hook;
use crate::step::StepLogs;
use crate::{Context, Parameter, Stage, Tensors};

/// What the ranks must all know about a step.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct StepCounts {
    pub(super) items: u64,
    pub(super) skipped: u64,
    pub(super) counters: Vec<(String, u64)>,
    pub(super) has_more: bool,
    /// All ranks log if one does, because a hook may make a collective at log steps.
    pub(super) is_log_step: bool,
    /// Rank 0's, so that a limit on time stops every rank at the same step.
    pub(super) elapsed: Duration,
    /// What was logged for the step and for the epoch, in a job that may lose a rank before the next log step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) values: Option<(Parts, Parts)>,
}

impl StepCounts {
    pub(super) fn merge(mut self, other: Self) -> Self {
        self.items += other.items;
        self.skipped += other.skipped;
        self.counters.extend(other.counters);
        self.has_more |= other.has_more;
        self.is_log_step |= other.is_log_step;
        self.values = self.values.zip(other.values).map(|((a, b), (c, d))| (a.merge(c), b.merge(d)));
        self
    }
}

pub(super) struct PhaseResult {
    pub(super) counts: StepCounts,
    /// This process's losses, with their weights.
    pub(super) losses: Vec<(Tensor<1>, f64)>,
    pub(super) logged: Logged,
}

/// What the steps of one update have logged.
#[derive(Default)]
pub(super) struct Logged {
    own: Aggregator,
    means: Option<BTreeMap<String, f64>>,
}

impl Logged {
    /// Over all ranks. A collective.
    pub(super) fn mean(&mut self, name: &str, mesh: &Mesh) -> Result<Option<f64>> {
        if self.means.is_none() {
            self.means = Some(self.own.merged(mesh)?.means().collect());
        }
        Ok(self.means.as_ref().and_then(|means| means.get(name)).copied())
    }
}

/// What the rounds of one phase have given.
struct Rounds {
    accumulator: Accumulator,
    /// For each micro-batch. The losses have no autodiff.
    outputs: Vec<(StepLogs, Option<WeightedLoss>)>,
}

impl Training<'_> {
    /// Runs forward and backward for each round of `batch`, and then syncs with the other ranks.
    ///
    /// There are no gradients if every micro-batch was skipped, or f16 overflowed. An attempt that is repeated
    /// starts from the model's `buffers` again.
    pub(super) fn compute_gradients(
        &mut self,
        batch: &mut LocalBatch,
        buffers: Option<&Tensors>,
    ) -> Result<(Option<Tensors>, PhaseResult)> {
        let mut is_repeated = false;
        self.with_batch(batch, |it, batch| {
            if let Some(buffers) = buffers.filter(|_| std::mem::replace(&mut is_repeated, true)) {
                it.run.ctx.engine.model.set_tensors(buffers);
            }
            it.attempt_gradients(batch)
        })
    }

    /// This rank's counts, before any step has added to them.
    pub(super) fn own_counts(&self, batch: &LocalBatch) -> StepCounts {
        StepCounts {
            items: batch.items(),
            skipped: batch.skipped,
            counters: Vec::new(),
            has_more: batch.has_more,
            is_log_step: self.run.ctx.is_log_step,
            elapsed: self.elapsed_before + (self.run.config.clock)().saturating_sub(self.clock_at_start),
            values: None,
        }
    }

    fn attempt_gradients(&mut self, batch: &mut LocalBatch) -> Result<(Option<Tensors>, PhaseResult)> {
        let Rounds { accumulator, outputs } = if self.run.ctx.options.auto_micro_batches {
            self.run_rounds_that_fit(batch)
        } else {
            self.run_rounds(batch)
        }?;
        let (mut counts, mut logged) = (self.own_counts(batch), Logged::default());
        let (mut losses, mut pending) =
            (Vec::new(), self.run.mesh().is_elastic().then(<[Aggregator; 2]>::default));
        let [step_values, epoch_values] =
            pending.as_mut().map_or([&mut self.step_values, &mut self.epoch_values], |it| it.each_mut());
        for (logs, loss) in outputs {
            for mut entry in logs.entries {
                entry.weight.get_or_insert(loss.as_ref().map_or(0.0, |loss| loss.weight));
                logged.own.push_copy(&entry);
                if entry.per_epoch { &mut *epoch_values } else { &mut *step_values }.push(entry);
            }
            counts.counters.extend(logs.counts);
            losses.extend(loss.map(|loss| (loss.mean, loss.weight)));
        }
        if let Some([step, epoch]) = &mut pending {
            counts.values = Some((step.parts()?, epoch.parts()?));
        }
        let (engine, inputs) = self.engine_and_inputs();
        let (gradients, mut counts) = engine.sync(inputs, batch, accumulator, counts, StepCounts::merge)?;
        if let Some(([step, epoch], (all_of_step, all_of_epoch))) = pending.zip(counts.values.take()) {
            // A rank may be lost before they are asked for.
            logged.means = Some(all_of_step.means().chain(all_of_epoch.means()).collect());
            self.step_values.absorb(step, all_of_step, self.run.mesh())?;
            self.epoch_values.absorb(epoch, all_of_epoch, self.run.mesh())?;
        }
        self.run.ctx.is_log_step = counts.is_log_step;
        Ok((gradients, PhaseResult { counts, losses, logged }))
    }

    fn run_rounds(&mut self, batch: &mut LocalBatch) -> Result<Rounds> {
        let Context { engine, progress, .. } = &mut self.run.ctx;
        let (mut accumulator, mut outputs) = (engine.accumulator(batch, progress)?, Vec::new());
        for round in &mut batch.rounds {
            let (engine, inputs) = self.engine_and_inputs();
            let (losses, logs) = engine.forward(inputs, round, &mut accumulator)?;
            let means: Vec<_> = losses.iter().flatten().map(|loss| loss.mean.clone()).collect();
            hook!(self.run, on_before_backward, &means)?;
            drop(means);

            let (engine, inputs) = self.engine_and_inputs();
            engine.backward(inputs, round, &losses, &mut accumulator)?;
            let detached = |loss: WeightedLoss| WeightedLoss { mean: loss.mean.without_autodiff(), ..loss };
            let losses: Vec<_> = losses.into_iter().map(|loss| loss.map(detached)).collect();
            if self.run.ctx.options.auto_micro_batches {
                // A failed allocation may have spoilt a loss or a logged value, and no gradient.
                let means = losses.iter().flatten().map(|loss| &loss.mean);
                let results =
                    accumulator.gradients().chain(means).chain(logs.iter().flat_map(|logs| logs.tensors()));
                self.run.ctx.engine.check_round(&self.feed, results)?;
            }
            outputs.extend(logs.into_iter().zip(losses));
            hook!(self.run, on_after_backward)?;
        }
        Ok(Rounds { accumulator, outputs })
    }

    /// Starts again with micro-batches of half the size, on all ranks, for as long as any runs out of memory.
    fn run_rounds_that_fit(&mut self, batch: &mut LocalBatch) -> Result<Rounds> {
        let buffers = self.run.ctx.engine.model.tensors(Parameter::is_buffer);
        // Otherwise earlier work would fail with the first round.
        self.run.ctx.engine.flush()?;
        loop {
            let outcome = guard_own(|| self.run_rounds(batch));
            let engine = &mut self.run.ctx.engine;
            let rounds = match outcome {
                Err(error) if !engine.can_retry(&error, batch) => return Err(error),
                outcome => outcome.ok(),
            };
            let has_failed = engine.mesh.any(rounds.is_none())?;
            if let Some(rounds) = rounds.filter(|_| !has_failed) {
                return Ok(rounds);
            }
            engine.free_failed_pass();
            if engine.model.layout().has_buffers() {
                engine.model.set_tensors(&buffers);
            }
            self.feed.halve(batch);
            let (step, items) =
                (self.run.ctx.progress.global_step + 1, batch.rounds.first().map_or(0, |it| it[0].items()));
            self.run.mesh().warn(format_args!(
                "a device ran out of memory at step {step}; going on with micro-batches of {items}, and the same global batch"
            ));
        }
    }

    fn engine_and_inputs(&mut self) -> (&mut Engine, Inputs<'_>) {
        let Context { engine, progress, .. } = &mut self.run.ctx;
        (engine, Inputs { task: self.run.hooks.task(), feed: &self.feed, stage: Stage::Fit, progress })
    }
}
