//! One phase's gradient for one global batch: the weighted mean over every slice, wherever it ran.

use std::time::Duration;

use anyhow::ensure;
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::hook;
use super::lanes::{Round, failed_step, on_devices};
use super::replicas::Replicas;
use super::training::Training;
use crate::data::{Draw, Slice};
use crate::error::{Result, guard};
use crate::model::Model;
use crate::precision::{LossScale, widen};
use crate::step::Notes;
use crate::{Activity, Loss, Tensors};

/// The host values that ranks exchange beside their gradients.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tally {
    weight: f64,
    has_gradient: Vec<bool>,
    pub(super) items: u64,
    pub(super) counts: Vec<(String, u64)>,
    pub(super) has_more: bool,
    pub(super) wants_log: bool,
    /// Rank 0's, so that a limit on time stops every rank at the same step.
    pub(super) elapsed: Duration,
}

impl Tally {
    /// A later phase saw the same items, and adds only its counts.
    pub(super) fn after(mut self, earlier: Self) -> Self {
        self.counts.extend(earlier.counts);
        self
    }

    fn merge(mut self, other: Self) -> Self {
        self.weight += other.weight;
        self.has_gradient.iter_mut().zip(other.has_gradient).for_each(|(mine, theirs)| *mine |= theirs);
        self.items += other.items;
        self.counts.extend(other.counts);
        self.has_more |= other.has_more;
        self.wants_log |= other.wants_log;
        self
    }
}

pub(super) struct Outcome {
    /// There are none when every slice was skipped, or f16 overflowed.
    pub(super) gradients: Option<Tensors>,
    pub(super) tally: Tally,
    /// This process's losses, with their weights.
    pub(super) losses: Vec<(Tensor<1>, f64)>,
}

impl Training<'_> {
    pub(super) fn compute_gradients(&mut self, draw: &mut Draw) -> Result<Outcome> {
        let ctx = &self.run.ctx;
        let loss_scale = ctx.phases[ctx.phase].loss_scale.map_or(1.0, LossScale::factor);
        // Slices usually weigh what they hold, and a lone slice's weight is known before its backward pass.
        let is_one_slice = ctx.ranks.size == 1 && matches!(&draw.rounds[..], [only] if only.len() == 1);
        let items = (draw.positions.end - draw.positions.start) as f64;
        let mut replicas =
            Replicas::new(ctx, draw.rounds.iter().map(Vec::len).max().unwrap_or(0), items / loss_scale);

        let mut tally = Tally { items: draw.items(), has_more: draw.has_more, ..Tally::default() };
        let mut all_losses = Vec::new();
        for slices in &mut draw.rounds {
            let losses = self.forward(slices, &mut replicas.models, &mut tally)?;
            if let (true, Some((_, weight))) = (is_one_slice, &losses[0]) {
                replicas.divisor = weight / loss_scale;
            }
            all_losses.extend(
                losses.iter().flatten().map(|(loss, weight)| (loss.clone().without_autodiff(), *weight)),
            );
            self.backward(slices, losses, &mut replicas)?;
        }

        let ctx = &mut self.run.ctx;
        let mut total = replicas.into_total(ctx);
        tally.weight = total.weight;
        tally.has_gradient = total.has_gradient();
        tally.wants_log = ctx.is_log_step;
        tally.elapsed = self.elapsed_before + (self.run.trainer.clock)().saturating_sub(self.clock_at_start);
        let tally = ctx.ranks.merge(tally, Tally::merge)?;
        total.add_ranks(ctx, &tally.has_gradient, tally.weight)?;
        let gradients = total.into_mean(ctx)?;
        ctx.timeline.lap(Activity::Reduction);
        Ok(Outcome { gradients, tally, losses: all_losses })
    }

    /// Each slice's loss and weight, unless it was skipped.
    fn forward(
        &mut self,
        slices: &mut [Slice],
        replicas: &mut [Model],
        tally: &mut Tally,
    ) -> Result<Vec<Option<(Tensor<1>, f64)>>> {
        let (ctx, task) = (&mut self.run.ctx, self.run.task.as_ref());
        let mut round = Round { feed: &self.feed, slices, replicas };
        let outputs = round
            .run(ctx, &mut self.run.draws[0], |model, batch, step| check(task.train(model, batch, step)?))?;
        let mut losses = Vec::with_capacity(outputs.len());
        for ((Loss { mean, count }, Notes { entries, counts }), slice) in
            outputs.into_iter().zip(slices.iter())
        {
            let weight = if mean.is_some() { count.unwrap_or(slice.items()) as f64 } else { 0.0 };
            for mut entry in entries {
                entry.weight.get_or_insert(weight);
                if entry.per_epoch { &mut self.epoch_ledger } else { &mut self.step_ledger }.push(entry);
            }
            tally.counts.extend(counts);
            losses.push(mean.map(|mean| (widen(mean), weight)));
        }
        ctx.timeline.lap(Activity::Forward);
        Ok(losses)
    }

    fn backward(
        &mut self,
        slices: &[Slice],
        losses: Vec<Option<(Tensor<1>, f64)>>,
        Replicas { models, sums, divisor, .. }: &mut Replicas,
    ) -> Result<()> {
        let shown: Vec<_> = losses.iter().flatten().map(|(loss, _)| loss.clone()).collect();
        hook!(self.run, on_before_backward, &shown)?;
        let ctx = &mut self.run.ctx;
        let outcomes =
            on_devices(ctx, losses.into_iter().zip(models).zip(sums), |_, ((loss, replica), sum)| {
                let Some((loss, weight)) = loss else { return Ok(()) };
                guard(|| {
                    let scaled = if weight == *divisor { loss } else { loss.mul_scalar(weight / *divisor) };
                    replica.take_gradients(&mut scaled.backward(), &mut sum.gradients);
                    sum.weight += weight;
                    Ok(())
                })
            });
        for (outcome, slice) in outcomes.into_iter().zip(slices) {
            outcome.map_err(|cause| {
                failed_step(ctx, &self.feed, slice, cause.context("in the backward pass"))
            })?;
        }
        ctx.timeline.lap(Activity::Backward);
        hook!(self.run, on_after_backward)
    }
}

fn check(loss: Loss) -> anyhow::Result<Loss> {
    if let Some(mean) = &loss.mean {
        let [elements] = mean.dims();
        ensure!(elements == 1, "the loss has {elements} elements; return their mean");
        ensure!(
            mean.is_tracked(),
            "the loss depends on no trainable parameter; unfreeze some, or return `Loss::skip()`"
        );
    }
    Ok(loss)
}
