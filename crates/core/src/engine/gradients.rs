//! A phase's gradient for one global batch: `forward` and `backward` for each round, and then `sync`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::accumulator::{Accumulated, Accumulator, Scaling, WeightedLoss};
use super::overlap::{Overlap, Timing, buckets_of};
use super::{Engine, GradientSums, Inputs, WeightedSum, loss_scaling};
use crate::data::{LocalBatch, MicroBatch};
use crate::error::Result;
use crate::precision::LossScale;
use crate::step::StepLogs;
use crate::{Activity, Progress, Tensors};

/// What the ranks tell each other before they combine their gradients.
#[derive(Serialize, Deserialize)]
struct Contribution<T> {
    weight: f64,
    has_gradient: Vec<bool>,
    has_given_up_overlap: bool,
    /// The loop's own values, which travel along to save it a collective.
    extra: T,
}

/// The mean gradients, with the mean changes to the buffers.
struct Mean {
    tensors: Tensors,
    /// The weight of the whole global batch.
    weight: f64,
    /// What the backward passes assumed that to be.
    expected_weight: f64,
    buffers: Option<Tensors>,
}

impl Engine {
    /// Starts the running phase's gradient for `batch`.
    pub(crate) fn accumulator(&mut self, batch: &LocalBatch, progress: &Progress) -> Result<Accumulator> {
        let (first, precision) = (&self.devices[0], self.options.precision);
        let (dtype, is_mixed) =
            (precision.compute_dtype(), precision.compute_dtype() != precision.weight_dtype());
        if let Some(kernels) =
            first.update_kernels.as_ref().filter(|it| is_mixed && it.keeps_copies_in(dtype))
        {
            first.run_update(|| self.model.make_working_copies(kernels.as_ref(), dtype));
        }
        self.executor.prepare_step(&mut self.model, &self.devices);
        let (items, loss_scale) = (batch.global_items(), self.phases[self.phase].loss_scale);
        self.accumulator_expecting(
            batch,
            progress,
            loss_scale.map_or(items, |scale| scale.expected_weight(items)),
        )
    }

    /// Runs the task's training step on each micro-batch of a round. A skipped one has no loss.
    pub(crate) fn forward(
        &mut self,
        inputs: Inputs,
        round: &mut [MicroBatch],
        accumulator: &mut Accumulator,
    ) -> Result<(Vec<Option<WeightedLoss>>, Vec<StepLogs>)> {
        self.begin_round();
        let (executor, mut env) = self.executor_and_env(inputs);
        let outputs = executor.forward(&mut env, round, accumulator)?;
        self.timeline.lap(Activity::Forward);
        Ok(outputs.into_iter().unzip())
    }

    /// Adds the gradients of the round's `losses` to the accumulator, or to the ranks' sum of the buckets.
    pub(crate) fn backward(
        &mut self,
        inputs: Inputs,
        round: &[MicroBatch],
        losses: &[Option<WeightedLoss>],
        accumulator: &mut Accumulator,
    ) -> Result<()> {
        let (executor, mut env) = self.executor_and_env(inputs);
        executor.backward(&mut env, round, losses, accumulator)?;
        accumulator.rounds_left -= 1;
        if let (Some(sharded), Some(coordinator)) = (&self.sharded, &self.mesh.coordinator) {
            sharded.release_blocks();
            // No rank may offer a bucket again before all have offered it once.
            coordinator.barrier()?;
            self.timeline.lap(Activity::Reduction);
        }
        Ok(())
    }

    /// Combines the ranks' sums into the gradients to update with, and applies the changes to the buffers. There
    /// are none if every micro-batch was skipped, or f16 overflowed. It also merges every rank's `extra`.
    pub(crate) fn sync<T: Serialize + DeserializeOwned>(
        &mut self,
        inputs: Inputs,
        batch: &mut LocalBatch,
        accumulator: Accumulator,
        extra: T,
        merge: fn(T, T) -> T,
    ) -> Result<(Option<Tensors>, T)> {
        let (mean, extra) = self.reduce(inputs.progress, accumulator, extra, merge)?;
        let mean = match self.phases[self.phase].loss_scale {
            _ if mean.weight <= 0.0 => None,
            Some(scale) => self.unless_overflowed(mean, scale, inputs, batch)?,
            None => Some(mean),
        };
        let gradients = mean.map(|mean| self.update_buffers(mean));
        self.timeline.lap(Activity::Reduction);
        Ok((gradients, extra))
    }

    fn accumulator_expecting(
        &mut self,
        batch: &LocalBatch,
        progress: &Progress,
        expected_weight: f64,
    ) -> Result<Accumulator> {
        let buckets = self.start_buckets(progress)?;
        let phase = &self.phases[self.phase];
        let scaling = Scaling {
            expected_weight,
            loss_scale: phase.loss_scale.map_or(1.0, LossScale::factor),
            is_one_micro_batch: self.mesh.is_alone()
                && matches!(&batch.rounds[..], [only] if only.len() == 1),
        };
        let widest_round = batch.rounds.iter().map(Vec::len).max().unwrap_or(0);
        let accumulator =
            self.executor.accumulator(&self.model, phase, &self.devices[..], widest_round, scaling);
        let mut accumulator = accumulator.with_kernels(&self.devices[0].update_kernels);
        accumulator.rounds_left = batch.rounds.len();
        let (Some(buckets), Some(coordinator)) = (buckets, self.mesh.coordinator.clone()) else {
            return Ok(accumulator);
        };
        let timing = match (self.options.overlaps(), &self.sharded) {
            (true, _) => Timing::Beside,
            (false, Some(_)) => Timing::InTurn,
            (false, None) => Timing::Afterwards,
        };
        Ok(accumulator.with_overlap(|watched| Overlap::new(coordinator, buckets, watched, timing)))
    }

    /// The running phase's buckets, if its gradients are to be summed in some.
    fn start_buckets(&mut self, progress: &Progress) -> Result<Option<Vec<Vec<usize>>>> {
        let buckets = match &self.sharded {
            Some(sharded) => sharded.blocks().to_vec(),
            None if self.takes_buckets && !self.has_given_up_overlap => {
                let (parameters, phase) = (&self.model.layout().parameters, &self.phases[self.phase]);
                let is_trained = |index: usize| parameters[index].is_trainable() && phase.owns(index);
                buckets_of(parameters, is_trained, self.options.bucket_bytes())
            }
            None => return Ok(None),
        };
        // One bucket is complete only at the end of the pass. Among explicit sizes, all must give the same bits.
        if self.sharded.is_none() && buckets.len() < 2 && self.options.bucket_cap_mb.is_none() {
            return Ok(None);
        }
        let reducer = self.call_sync(progress, |sync, ctx| Ok(sync.bucket_reducer(ctx)))?;
        Ok(reducer.zip(self.mesh.coordinator.as_ref()).map(|(reducer, coordinator)| {
            coordinator.reduce_with(reducer);
            buckets
        }))
    }

    fn reduce<T: Serialize + DeserializeOwned>(
        &mut self,
        progress: &Progress,
        accumulator: Accumulator,
        extra: T,
        merge: fn(T, T) -> T,
    ) -> Result<(Mean, T)> {
        let Accumulated { sums, weight: own_weight, scaling, buffers, has_given_up_overlap } =
            accumulator.finish(self.device());
        let parameters = 0..self.model.layout().parameters.len();
        let has_gradient = parameters.map(|index| sums.iter().any(|sum| sum.has(index))).collect();
        let own = Contribution { weight: own_weight, has_gradient, has_given_up_overlap, extra };
        let Contribution { weight: total_weight, has_gradient, has_given_up_overlap, extra } =
            self.mesh.merge(own, |a, b| Contribution {
                weight: a.weight + b.weight,
                has_gradient: a.has_gradient.iter().zip(b.has_gradient).map(|(a, b)| *a || b).collect(),
                has_given_up_overlap: a.has_given_up_overlap || b.has_given_up_overlap,
                extra: merge(a.extra, b.extra),
            })?;

        if has_given_up_overlap
            && !std::mem::replace(&mut self.has_given_up_overlap, true)
            && self.mesh.is_first()
        {
            tracing::info!(
                "the step maps or differentiates its model, so the gradients are summed only after the backward pass"
            );
        }

        let present = (0..has_gradient.len()).filter(|&index| has_gradient[index]).collect();
        let sums = GradientSums { per_device: sums, present, own_weight, total_weight };
        let WeightedSum { mut tensors, weight } =
            self.call_sync(progress, |sync, ctx| sync.reduce(sums, ctx))?;
        if let Some(early) = self.mesh.coordinator.as_ref().and_then(|coordinator| coordinator.take_reduced())
        {
            tensors.add_all(early);
        }
        let divisor = scaling.divisor();
        if weight > 0.0 && weight != divisor {
            self.devices[0].run(|| tensors.scale(divisor / weight));
        }
        Ok((Mean { tensors, weight: total_weight, expected_weight: scaling.expected_weight, buffers }, extra))
    }

    /// Checks an f16 step for overflow, and adjusts the loss scale.
    fn unless_overflowed(
        &mut self,
        mut mean: Mean,
        scale: LossScale,
        inputs: Inputs,
        batch: &mut LocalBatch,
    ) -> Result<Option<Mean>> {
        let (weight, expected) = (mean.weight, mean.expected_weight);
        let mut has_overflowed = loss_scaling::has_overflowed(self, &mean.tensors, scale)?;
        // A wrong guess at the weight acts as another loss scale. If it may have caused an underflow or an
        // overflow, the gradient is computed again with the true weight. That calls no hook and logs nothing.
        if expected > 2.0 * weight || (has_overflowed && expected < weight) {
            drop(mean);
            let mut accumulator = self.accumulator_expecting(batch, inputs.progress, weight)?;
            for round in &mut batch.rounds {
                let (losses, _) = self.forward(inputs, round, &mut accumulator)?;
                self.backward(inputs, round, &losses, &mut accumulator)?;
            }
            (mean, ()) = self.reduce(inputs.progress, accumulator, (), |(), ()| ())?;
            has_overflowed = loss_scaling::has_overflowed(self, &mean.tensors, scale)?;
        }
        let scale = scale.with_weight_per_item(weight / batch.global_items());
        let next = loss_scaling::next_scale(scale, has_overflowed, &mean.tensors, inputs.progress)?;
        self.phases[self.phase].loss_scale = Some(next);
        Ok((!has_overflowed).then_some(mean))
    }

    /// Adds the mean changes to the model's buffers, and returns the rest, which are the gradients.
    fn update_buffers(&mut self, Mean { mut tensors, buffers, .. }: Mean) -> Tensors {
        if let Some(mut buffers) = buffers {
            for index in Vec::from_iter(buffers.indices().filter(|&index| tensors.has(index))) {
                buffers.add(index, tensors.take_at(index));
            }
            self.model.set_tensors(&buffers);
        }
        tensors
    }
}
