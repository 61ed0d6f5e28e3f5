//! The loop's part in one phase's gradient: the hooks between the engine's passes, and what the steps log and count.

use std::time::Duration;

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::Training;
use crate::data::LocalBatch;
use crate::engine::{Engine, Inputs, WeightedLoss};
use crate::error::Result;
use crate::run::hooks::hook;
use crate::step::StepLogs;
use crate::{Context, Stage, Tensors};

/// What the ranks must all know about a step.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct StepCounts {
    pub(super) items: u64,
    pub(super) counters: Vec<(String, u64)>,
    pub(super) has_more: bool,
    /// All ranks log if one does, because a hook may make a collective at log steps.
    is_log_step: bool,
    /// Rank 0's, so that a limit on time stops every rank at the same step.
    pub(super) elapsed: Duration,
}

impl StepCounts {
    /// Takes in an earlier phase's. That saw the same items, so only its counters add.
    pub(super) fn after(mut self, earlier: Self) -> Self {
        self.counters.extend(earlier.counters);
        self
    }

    fn merge(mut self, other: Self) -> Self {
        self.items += other.items;
        self.counters.extend(other.counters);
        self.has_more |= other.has_more;
        self.is_log_step |= other.is_log_step;
        self
    }
}

pub(super) struct PhaseResult {
    /// There are none when every micro-batch was skipped, or f16 overflowed.
    pub(super) gradients: Option<Tensors>,
    pub(super) counts: StepCounts,
    /// This process's losses, with their weights.
    pub(super) losses: Vec<(Tensor<1>, f64)>,
}

impl Training<'_> {
    /// Runs forward and backward for each round of `batch`, and then syncs with the other ranks.
    pub(super) fn compute_gradients(&mut self, batch: &mut LocalBatch) -> Result<PhaseResult> {
        let mut counts =
            StepCounts { items: batch.items(), has_more: batch.has_more, ..StepCounts::default() };
        let (mut accumulator, mut all_losses) = (self.run.ctx.engine.accumulator(batch), Vec::new());
        for round in &mut batch.rounds {
            let (engine, inputs) = self.engine_and_inputs();
            let (losses, logs) = engine.forward(inputs, round, &mut accumulator)?;
            self.collect_logs(logs, &losses, &mut counts);
            let means: Vec<_> = losses.iter().flatten().map(|loss| loss.mean.clone()).collect();
            hook!(self.run, on_before_backward, &means)?;
            drop(means);

            let (engine, inputs) = self.engine_and_inputs();
            engine.backward(inputs, round, &losses, &mut accumulator)?;
            hook!(self.run, on_after_backward)?;
            all_losses
                .extend(losses.into_iter().flatten().map(|loss| (loss.mean.without_autodiff(), loss.weight)));
        }

        counts.is_log_step = self.run.ctx.is_log_step;
        counts.elapsed = self.elapsed_before + (self.run.config.clock)().saturating_sub(self.clock_at_start);
        let (engine, inputs) = self.engine_and_inputs();
        let (gradients, counts) = engine.sync(inputs, batch, accumulator, counts, StepCounts::merge)?;
        self.run.ctx.is_log_step = counts.is_log_step;
        Ok(PhaseResult { gradients, counts, losses: all_losses })
    }

    fn engine_and_inputs(&mut self) -> (&mut Engine, Inputs<'_>) {
        let Context { engine, progress, .. } = &mut self.run.ctx;
        (engine, Inputs { task: self.run.hooks.task(), feed: &self.feed, stage: Stage::Fit, progress })
    }

    fn collect_logs(
        &mut self,
        logs: Vec<StepLogs>,
        losses: &[Option<WeightedLoss>],
        counts: &mut StepCounts,
    ) {
        for (logs, loss) in logs.into_iter().zip(losses) {
            for mut entry in logs.entries {
                entry.weight.get_or_insert(loss.as_ref().map_or(0.0, |loss| loss.weight));
                if entry.per_epoch { &mut self.epoch_values } else { &mut self.step_values }.push(entry);
            }
            counts.counters.extend(logs.counts);
        }
    }
}
