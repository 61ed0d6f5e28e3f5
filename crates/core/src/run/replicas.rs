//! The copies of the model that one phase's slices run on, and how their sums become one mean.

use burn::tensor::Tensor;

use super::buffers::{Buffers, Statistics};
use super::sharding;
use crate::error::Result;
use crate::model::Model;
use crate::options::Precision;
use crate::{Context, Parameter, Tensors};

pub(super) struct Replicas {
    /// One for each device that has a slice, or one for all the devices of a pipeline.
    pub(super) models: Vec<Model>,
    pub(super) sums: Vec<Sum>,
    /// Each model's, unless the model has none.
    buffers: Vec<Buffers>,
    /// The model's buffers before the phase, and the replicas' view of them, if they have their own.
    before: Option<[Tensors; 2]>,
    /// What a slice's weight is divided by before its loss is multiplied with it. When that is the sum
    /// of all weights, the sum of the gradients is already the mean and needs no further pass.
    pub(super) divisor: f64,
}

/// What one device has added up.
pub(super) struct Sum {
    pub(super) gradients: Tensors,
    pub(super) weight: f64,
}

/// The sum over some devices. Buffers ride along as weighted changes: averaging the changes, and not
/// the values, leaves a buffer that no replica touched exactly as it was.
pub(super) struct Total {
    pub(super) tensors: Tensors,
    /// The gradients of the devices after the first, when they stay there for an interconnect to sum.
    others: Vec<Tensors>,
    pub(super) weight: f64,
    divisor: f64,
    buffers: Option<Tensors>,
}

impl Replicas {
    /// Only the running phase's parameters get gradients.
    pub(super) fn new(ctx: &Context, count: usize, divisor: f64) -> Self {
        let owns = |parameter| ctx.phases[ctx.phase].owns(parameter);
        // Backward locks a graph, so every further device needs leaves of its own.
        let is_pipeline = ctx.placement.is_some();
        let can_share = ctx.options.precision == Precision::True32
            && !ctx.options.activation_checkpointing
            && !is_pipeline;
        let dtype = ctx.options.precision.compute_dtype();
        let lanes = ctx.lanes.iter().take(if is_pipeline { 1 } else { count.max(1) }).enumerate();
        let models = lanes.map(|(index, lane)| match index {
            0 if can_share => ctx.model.restricted_to(owns),
            0 => ctx.model.for_evaluation_in(dtype).with_leaves(&lane.training_device, owns),
            _ => ctx.model.for_evaluation_in(dtype).on(&lane.device).with_leaves(&lane.training_device, owns),
        });
        let mut models: Vec<_> = models.collect();
        let nothing = || Sum { gradients: Tensors::empty(ctx.model.layout().clone()), weight: 0.0 };
        let is_the_only_one = can_share && ctx.mesh.size() * ctx.lanes.len() == 1;
        let stateful = models.iter_mut().filter(|model| model.layout().has_buffers());
        let buffers: Vec<_> = stateful.map(|model| Buffers::of(model, ctx)).collect();
        let before = buffers.first().filter(|_| !is_the_only_one);
        let before = before.map(|first| [ctx.model.tensors(Parameter::is_buffer), first.values.clone()]);
        Self { sums: models.iter().map(|_| nothing()).collect(), models, buffers, before, divisor }
    }

    /// Runs the forward passes of a round. They run again if they turn out to read the batch-norm statistics.
    pub(super) fn begin_round<T>(&mut self, mut forward: impl FnMut(&mut [Model]) -> Result<T>) -> Result<T> {
        let mut from = |replicas: &mut Self, start| {
            let pairs = replicas.buffers.iter_mut().zip(&mut replicas.models);
            pairs.for_each(|(buffers, model)| buffers.begin_round(model, start));
            forward(&mut replicas.models)
        };
        let outcome = from(self, Statistics::Zero);
        if self.models.iter().all(Model::has_only_updated_norms) {
            return outcome;
        }
        drop(outcome);
        self.end_round(|_| false);
        from(self, Statistics::Rounded)
    }

    /// Keeps or undoes what the round did to each model's buffers.
    pub(super) fn end_round(&mut self, is_kept: impl Fn(usize) -> bool) {
        for (index, (buffers, model)) in self.buffers.iter_mut().zip(&mut self.models).enumerate() {
            if is_kept(index) { buffers.keep_round(model) } else { buffers.undo_round(model) }
        }
    }

    /// Sums in device order, onto the first. The replicas are gone afterwards, so that the update can
    /// work in place.
    pub(super) fn into_total(self, ctx: &Context) -> Total {
        let Self { sums, buffers, before, divisor, .. } = self;
        let (mut tensors, mut total_weight) = (Tensors::empty(ctx.model.layout().clone()), 0.0);
        let mut others = Vec::new();
        for (index, Sum { gradients, weight }) in sums.into_iter().enumerate() {
            let here = |tensor: Tensor<1>| if index == 0 { tensor } else { tensor.to_device(ctx.device()) };
            if index > 0 {
                others.push(gradients);
            } else {
                gradients.into_present().for_each(|(parameter, sum)| tensors.add(parameter, here(sum)));
            }
            if let Some([_, before]) = before.as_ref().filter(|_| weight > 0.0) {
                let after = buffers[index].values.clone().into_present();
                for ((buffer, after), (_, before)) in after.zip(before.clone().into_present()) {
                    tensors.add(buffer, (here(after) - before).mul_scalar(weight / divisor));
                }
            }
            total_weight += weight;
        }
        Total { tensors, others, weight: total_weight, divisor, buffers: before.map(|[own, _]| own) }
    }
}

impl Total {
    /// Which of the model's tensors any of this process's devices has a sum for.
    pub(super) fn has_gradient(&self) -> Vec<bool> {
        let has =
            |index: usize| self.others.iter().chain([&self.tensors]).any(|own| own.values[index].is_some());
        (0..self.tensors.values.len()).map(has).collect()
    }

    /// Sums over the ranks whatever any of them has; the others add zeros.
    pub(super) fn add_ranks(&mut self, ctx: &Context, is_present: &[bool], weight: f64) -> Result<()> {
        self.weight = weight;
        let present: Vec<_> = (0..is_present.len()).filter(|&index| is_present[index]).collect();
        if let Some(shards) = &ctx.phases[ctx.phase].shards {
            self.tensors.fill_with_zeros(&present, |path| ctx.home(path));
            return sharding::scatter(ctx, shards, &mut self.tensors);
        }
        let first = std::mem::replace(&mut self.tensors, Tensors::empty(ctx.model.layout().clone()));
        let sums = [first].into_iter().chain(self.others.drain(..)).collect();
        self.tensors = ctx.group.all_reduce_gradients(sums, &present, |path| ctx.home(path))?;
        Ok(())
    }

    pub(super) fn into_mean(self, ctx: &Context) -> Mean {
        let Self { mut tensors, weight, divisor, buffers, .. } = self;
        if weight > 0.0 && weight != divisor {
            ctx.lanes[0].run(|| tensors.update(|_, sum| sum.mul_scalar(divisor / weight)));
        }
        Mean { tensors, divisor, buffers }
    }
}

/// The mean gradients and changes to buffers. All ranks hold the same, so they decide alike.
pub(super) struct Mean {
    pub(super) tensors: Tensors,
    /// The one that the backward passes ran with.
    pub(super) divisor: f64,
    buffers: Option<Tensors>,
}

impl Mean {
    /// Applies the changes to the model's buffers, and returns the gradients.
    pub(super) fn accept(self, model: &mut Model) -> Tensors {
        let Self { mut tensors, buffers, .. } = self;
        if let Some(mut buffers) = buffers {
            for (buffer, change) in buffers.values.iter_mut().zip(&mut tensors.values) {
                if let Some(change) = change.take_if(|_| buffer.is_some()) {
                    *buffer = buffer.take().map(|value| value + change);
                }
            }
            model.set_tensors(&buffers);
        }
        tensors
    }
}
