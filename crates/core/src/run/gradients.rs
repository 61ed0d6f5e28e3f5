//! One phase's gradient for one global batch: the weighted mean over every slice, wherever it ran.

use std::time::Duration;

use anyhow::ensure;
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::flow::Flowed;
use super::lanes::on_devices;
use super::replicas::{Mean, Replicas};
use super::round::{Round, failed_step};
use super::training::Training;
use super::{hook, overflow};
use crate::data::{LocalBatch, MicroBatch};
use crate::error::{Result, guard};
use crate::precision::{LossScale, widen};
use crate::step::StepLogs;
use crate::{Activity, Loss, Tensors};

/// The host values that ranks exchange beside their gradients.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tally {
    weight: f64,
    has_gradient: Vec<bool>,
    pub(super) items: u64,
    pub(super) counts: Vec<(String, u64)>,
    pub(super) has_more: bool,
    wants_log: bool,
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

/// A slice's loss and its weight, unless it was skipped.
type Weighed = Option<(Tensor<1>, f64)>;

/// One computation of a phase's gradient.
struct Computation {
    replicas: Replicas,
    tally: Tally,
    losses: Vec<(Tensor<1>, f64)>,
    /// A repeat logs nothing and calls no hook.
    is_repeat: bool,
}

impl Training<'_> {
    pub(super) fn compute_gradients(&mut self, draw: &mut LocalBatch) -> Result<Outcome> {
        let items = (draw.positions.end - draw.positions.start) as f64;
        let loss_scale = self.run.ctx.phases[self.run.ctx.phase].loss_scale;
        // The weight of all slices is known only after their backward passes. Slices usually weigh what they hold.
        let expected = loss_scale.map_or(items, |scale| scale.expected_weight(items));
        let (mut mean, mut outcome) = self.compute_mean(draw, expected, false)?;
        let weight = outcome.tally.weight;
        let mut is_usable = weight > 0.0;
        if let Some(scale) = loss_scale.filter(|_| is_usable) {
            let mut has_overflowed = overflow::check(&self.run.ctx, &mean.tensors, scale)?;
            // A wrong guess acts as another loss scale, and must cause neither an overflow nor an underflow.
            let guess = mean.divisor * scale.factor();
            if guess > 2.0 * weight || (has_overflowed && guess < weight) {
                drop(mean);
                (mean, _) = self.compute_mean(draw, weight, true)?;
                has_overflowed = overflow::check(&self.run.ctx, &mean.tensors, scale)?;
            }
            overflow::adjust(
                &mut self.run.ctx,
                &mean.tensors,
                scale.weighing(weight / items),
                has_overflowed,
            )?;
            is_usable = !has_overflowed;
        }
        let ctx = &mut self.run.ctx;
        outcome.gradients = is_usable.then(|| mean.accept(&mut ctx.model));
        ctx.timeline.lap(Activity::Reduction);
        Ok(outcome)
    }

    fn compute_mean(
        &mut self,
        draw: &mut LocalBatch,
        weight: f64,
        is_repeat: bool,
    ) -> Result<(Mean, Outcome)> {
        let ctx = &self.run.ctx;
        let loss_scale = ctx.phases[ctx.phase].loss_scale.map_or(1.0, LossScale::factor);
        let is_one_slice = ctx.mesh.size() == 1 && matches!(&draw.rounds[..], [only] if only.len() == 1);
        let widest_round = draw.rounds.iter().map(Vec::len).max().unwrap_or(0);
        let mut work = Computation {
            replicas: Replicas::new(ctx, widest_round, weight / loss_scale),
            tally: Tally { items: draw.items(), has_more: draw.has_more, ..Tally::default() },
            losses: Vec::new(),
            is_repeat,
        };
        for slices in &mut draw.rounds {
            let losses = if self.run.ctx.placement.is_some() {
                self.flow(slices, &mut work)?
            } else {
                let losses = self.forward(slices, &mut work)?;
                if let (true, Some((_, weight))) = (is_one_slice, &losses[0]) {
                    work.replicas.divisor = weight / loss_scale;
                }
                self.backward(slices, &losses, &mut work)?;
                work.replicas.end_round(|device| losses.get(device).is_some_and(Option::is_some));
                losses
            };
            work.losses
                .extend(losses.into_iter().flatten().map(|(loss, weight)| (loss.without_autodiff(), weight)));
        }

        let (ctx, Computation { replicas, mut tally, losses, .. }) = (&mut self.run.ctx, work);
        let mut total = replicas.into_total(ctx);
        tally.weight = total.weight;
        tally.has_gradient = total.has_gradient();
        tally.wants_log = ctx.is_log_step;
        tally.elapsed = self.elapsed_before + (self.run.trainer.clock)().saturating_sub(self.clock_at_start);
        let tally = ctx.mesh.merge(tally, Tally::merge)?;
        // A hook may make a collective at log steps.
        ctx.is_log_step |= tally.wants_log;
        total.add_ranks(ctx, &tally.has_gradient, tally.weight)?;
        Ok((total.into_mean(ctx), Outcome { gradients: None, tally, losses }))
    }

    fn forward(&mut self, slices: &mut [MicroBatch], work: &mut Computation) -> Result<Vec<Weighed>> {
        let (ctx, task, draws) = (&mut self.run.ctx, self.run.task.as_ref(), &mut self.run.draws[0]);
        let outputs = work.replicas.begin_round(|replicas| {
            Round { feed: &self.feed, slices, replicas }
                .run(ctx, draws, |model, batch, step| check(task.train(model, batch, step)?))
        })?;
        Ok(self.take_notes(outputs, slices, work))
    }

    /// Both passes of a round through a pipeline, which interleaves them.
    fn flow(&mut self, slices: &mut [MicroBatch], work: &mut Computation) -> Result<Vec<Weighed>> {
        let Flowed { outputs, mut gradients, times } = self.flow_once(slices, &mut work.replicas)?;
        self.run.ctx.stage_times.iter_mut().flatten().zip(times).for_each(|(sum, time)| *sum += time);
        let losses = self.take_notes(outputs, slices, work);
        let kept = || slices.iter().zip(&losses).filter(|(_, loss)| loss.is_some()).map(|(slice, _)| slice);
        // The chunks share their buffers, and the last stage decides on a skip when later chunks are under way.
        if self.run.ctx.model.layout().has_buffers() && (1..slices.len()).contains(&kept().count()) {
            work.replicas.end_round(|_| false);
            let mut slices: Vec<_> = kept().map(MicroBatch::again).collect();
            gradients = self.flow_once(&mut slices, &mut work.replicas)?.gradients;
        }
        work.replicas.end_round(|_| kept().next().is_some());
        work.replicas.sums[0].gradients.add_all(gradients);
        work.replicas.sums[0].weight += losses.iter().flatten().map(|(_, weight)| weight).sum::<f64>();
        if !work.is_repeat {
            hook!(self.run, on_before_backward, &shown(&losses))?;
            hook!(self.run, on_after_backward)?;
        }
        Ok(losses)
    }

    fn flow_once(&mut self, slices: &mut [MicroBatch], replicas: &mut Replicas) -> Result<Flowed<Loss>> {
        let (ctx, task, draws) = (&mut self.run.ctx, self.run.task.as_ref(), &mut self.run.draws[0]);
        let divisor = replicas.divisor;
        replicas.begin_round(|replicas| {
            Round { feed: &self.feed, slices, replicas }.flow(
                ctx,
                draws,
                |model, batch, step| check(task.train(model, batch, step)?),
                Some(&|loss, items| weigh(loss, items).map(|weighed| scale(weighed, divisor))),
            )
        })
    }

    fn take_notes(
        &mut self,
        outputs: Vec<(Loss, StepLogs)>,
        slices: &[MicroBatch],
        work: &mut Computation,
    ) -> Vec<Weighed> {
        let mut losses = Vec::with_capacity(outputs.len());
        for ((loss, StepLogs { entries, counts }), slice) in outputs.into_iter().zip(slices) {
            let weighed = losses.push_mut(weigh(&loss, slice.items()));
            for mut entry in entries.into_iter().filter(|_| !work.is_repeat) {
                entry.weight.get_or_insert(weighed.as_ref().map_or(0.0, |(_, weight)| *weight));
                if entry.per_epoch { &mut self.epoch_values } else { &mut self.step_values }.push(entry);
            }
            work.tally.counts.extend(counts);
        }
        self.run.ctx.timeline.lap(Activity::Forward);
        losses
    }

    fn backward(&mut self, slices: &[MicroBatch], losses: &[Weighed], work: &mut Computation) -> Result<()> {
        if !work.is_repeat {
            hook!(self.run, on_before_backward, &shown(losses))?;
        }
        let (ctx, Replicas { models, sums, divisor, .. }) = (&mut self.run.ctx, &mut work.replicas);
        let outcomes =
            on_devices(ctx, losses.iter().cloned().zip(models).zip(sums), |_, ((loss, replica), sum)| {
                let Some((loss, weight)) = loss else { return Ok(()) };
                guard(|| {
                    let scaled = scale((loss, weight), *divisor);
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
        if work.is_repeat { Ok(()) } else { hook!(self.run, on_after_backward) }
    }
}

fn weigh(Loss { mean, count }: &Loss, items: usize) -> Weighed {
    mean.clone().map(|mean| (widen(mean), count.unwrap_or(items) as f64))
}

fn scale((loss, weight): (Tensor<1>, f64), divisor: f64) -> Tensor<1> {
    if weight == divisor { loss } else { loss.mul_scalar(weight / divisor) }
}

fn shown(losses: &[Weighed]) -> Vec<Tensor<1>> {
    losses.iter().flatten().map(|(loss, _)| loss.clone()).collect()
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
