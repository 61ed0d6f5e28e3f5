//! One phase's gradient for one global batch: the weighted mean over every slice, wherever it ran.

use std::time::Duration;

use anyhow::ensure;
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::hook;
use super::lanes::{Round, failed_step, on_devices};
use super::training::Training;
use crate::data::{Draw, Slice};
use crate::error::{Result, guard};
use crate::model::Model;
use crate::step::Notes;
use crate::{Activity, Context, Loss, Parameter, Tensors};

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
    /// There are none when every slice was skipped.
    pub(super) gradients: Option<Tensors>,
    pub(super) tally: Tally,
    /// This process's losses, with their weights.
    pub(super) losses: Vec<(Tensor<1>, f64)>,
}

/// What one device has added up.
struct Sum {
    gradients: Tensors,
    weight: f64,
}

impl Training<'_> {
    pub(super) fn compute_gradients(&mut self, draw: &mut Draw) -> Result<Outcome> {
        let ctx = &self.run.ctx;
        let mut replicas = replicate(ctx, draw.rounds.iter().map(Vec::len).max().unwrap_or(0));
        let mut sums: Vec<_> = replicas
            .iter()
            .map(|replica| Sum { gradients: Tensors::empty(replica.layout().clone()), weight: 0.0 })
            .collect();
        let has_many_replicas = ctx.ranks.size * ctx.lanes.len() > 1;
        let buffers = (has_many_replicas && ctx.model.layout().has_buffers())
            .then(|| ctx.model.tensors(Parameter::is_buffer));
        // Each loss is scaled by its share of this nominal weight. When slices weigh what they hold,
        // the sum is then already the mean, and needs no further pass over the gradients.
        let is_one_slice = !has_many_replicas && draw.rounds.len() == 1;
        let mut nominal = (draw.positions.end - draw.positions.start) as f64;

        let mut tally = Tally { items: draw.items(), has_more: draw.has_more, ..Tally::default() };
        let mut all_losses = Vec::new();
        for slices in &mut draw.rounds {
            let losses = self.forward(slices, &mut replicas, &mut tally)?;
            if let (true, Some((_, weight))) = (is_one_slice, &losses[0]) {
                nominal = *weight;
            }
            all_losses.extend(
                losses.iter().flatten().map(|(loss, weight)| (loss.clone().without_autodiff(), *weight)),
            );
            self.backward(slices, losses, nominal, &mut replicas, &mut sums)?;
        }

        tally.weight = sums.iter().map(|sum| sum.weight).sum();
        let ctx = &mut self.run.ctx;
        let mut total = add_devices(ctx, sums, &replicas, buffers.as_ref(), nominal);
        drop(replicas);
        tally.has_gradient = total.values.iter().map(Option::is_some).collect();
        tally.wants_log = ctx.is_log_step;
        tally.elapsed = self.elapsed_before + (self.run.trainer.clock)().saturating_sub(self.clock_at_start);
        let tally = ctx.ranks.merge(tally, Tally::merge)?;
        add_ranks(ctx, &mut total, &tally.has_gradient)?;
        if tally.weight > 0.0 && tally.weight != nominal {
            ctx.lanes[0].run(|| total.update(|_, sum| sum.mul_scalar(nominal / tally.weight)));
        }
        if let Some(mut buffers) = buffers {
            for (buffer, change) in
                buffers.values.iter_mut().zip(&mut total.values).filter(|(buffer, _)| buffer.is_some())
            {
                *buffer =
                    buffer.take().into_iter().chain(change.take()).reduce(|before, change| before + change);
            }
            ctx.model.set_tensors(&buffers);
        }
        ctx.timeline.lap(Activity::Reduction);
        Ok(Outcome { gradients: (tally.weight > 0.0).then_some(total), tally, losses: all_losses })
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
            let weight = count.unwrap_or(slice.items()) as f64;
            for mut entry in entries {
                entry.weight.get_or_insert(weight);
                if entry.per_epoch { &mut self.epoch_ledger } else { &mut self.step_ledger }.push(entry);
            }
            tally.counts.extend(counts);
            losses.push(mean.map(|mean| (mean, weight)));
        }
        ctx.timeline.lap(Activity::Forward);
        Ok(losses)
    }

    fn backward(
        &mut self,
        slices: &[Slice],
        losses: Vec<Option<(Tensor<1>, f64)>>,
        nominal: f64,
        replicas: &mut [Model],
        sums: &mut [Sum],
    ) -> Result<()> {
        let shown: Vec<_> = losses.iter().flatten().map(|(loss, _)| loss.clone()).collect();
        hook!(self.run, on_before_backward, &shown)?;
        let ctx = &mut self.run.ctx;
        let outcomes =
            on_devices(ctx, losses.into_iter().zip(replicas).zip(sums), |_, ((loss, replica), sum)| {
                let Some((loss, weight)) = loss else { return Ok(()) };
                guard(|| {
                    let scaled = if weight == nominal { loss } else { loss.mul_scalar(weight / nominal) };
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

/// The running phase's view of the model, for each of the first `count` devices. Backward locks a
/// graph, so every further device gets leaves of its own.
fn replicate(ctx: &Context, count: usize) -> Vec<Model> {
    let phase = &ctx.phases[ctx.phase];
    let mut replicas = vec![ctx.model.restricted_to(|parameter| phase.owns(parameter))];
    for lane in ctx.lanes.iter().take(count).skip(1) {
        replicas.push(replicas[0].replica().on(&lane.training_device));
    }
    replicas
}

/// Sums the devices' gradients in device order, onto the first.
///
/// Buffers ride along as weighted changes from `before`. Averaging the changes, and not the values,
/// leaves a buffer that no replica touched exactly as it was.
fn add_devices(
    ctx: &Context,
    sums: Vec<Sum>,
    replicas: &[Model],
    before: Option<&Tensors>,
    nominal: f64,
) -> Tensors {
    let mut parts = Vec::with_capacity(sums.len());
    for (Sum { mut gradients, weight }, replica) in sums.into_iter().zip(replicas) {
        if let Some(before) = before.filter(|_| weight > 0.0) {
            let after = replica.tensors(Parameter::is_buffer);
            for (index, (after, before)) in after.values.into_iter().zip(&before.values).enumerate() {
                if let (Some(after), Some(before)) = (after, before) {
                    gradients.add(
                        index,
                        (after.to_device(ctx.device()) - before.clone()).mul_scalar(weight / nominal),
                    );
                }
            }
        }
        parts.push(gradients);
    }
    let add = |mut total: Tensors, part: Tensors| {
        for (index, tensor) in part.values.into_iter().enumerate() {
            tensor.into_iter().for_each(|tensor| total.add(index, tensor.to_device(ctx.device())));
        }
        total
    };
    parts.into_iter().reduce(add).expect("there is a first device")
}

/// Sums over the ranks whatever any of them has; the others add zeros.
fn add_ranks(ctx: &Context, total: &mut Tensors, is_present: &[bool]) -> Result<()> {
    if ctx.ranks.size == 1 {
        return Ok(());
    }
    let indices: Vec<_> = (0..is_present.len()).filter(|&index| is_present[index]).collect();
    let own_or_zeros = |&index: &usize| {
        let parameter = &total.layout.parameters[index];
        total.values[index]
            .take()
            .unwrap_or_else(|| Tensor::zeros([parameter.elements()], (ctx.device(), parameter.dtype)))
    };
    let mut tensors = indices.iter().map(own_or_zeros).collect();
    ctx.ranks.all_reduce(&mut tensors)?;
    indices.into_iter().zip(tensors).for_each(|(index, sum)| total.values[index] = Some(sum));
    Ok(())
}
