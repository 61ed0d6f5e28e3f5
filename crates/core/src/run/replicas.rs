//! The copies of the model that one phase's slices run on, and how their sums become one mean.

use burn::tensor::Tensor;

use super::device_sum::add_devices;
use super::sharding;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::options::Precision;
use crate::{Context, Parameter, Tensors};

pub(super) struct Replicas {
    /// One for each device that has a slice, or one for all the devices of a pipeline.
    pub(super) models: Vec<Model>,
    pub(super) sums: Vec<Sum>,
    /// The model's buffers before the phase, and the replicas' view of them, if they have their own.
    buffers: Option<[Tensors; 2]>,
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
        let models: Vec<_> = models.collect();
        let nothing = || Sum { gradients: Tensors::empty(ctx.model.layout().clone()), weight: 0.0 };
        let is_the_only_one = can_share && ctx.ranks.size * ctx.lanes.len() == 1;
        let buffers = (!is_the_only_one && ctx.model.layout().has_buffers())
            .then(|| [&ctx.model, &models[0]].map(|model| model.tensors(Parameter::is_buffer)));
        Self { sums: models.iter().map(|_| nothing()).collect(), models, buffers, divisor }
    }

    /// Sums in device order, onto the first. The replicas are gone afterwards, so that the update can
    /// work in place.
    pub(super) fn into_total(self, ctx: &Context) -> Total {
        let Self { models, sums, buffers, divisor } = self;
        let (mut tensors, mut total_weight) = (Tensors::empty(ctx.model.layout().clone()), 0.0);
        let mut others = Vec::new();
        for (index, (Sum { gradients, weight }, replica)) in sums.into_iter().zip(models).enumerate() {
            let here = |tensor: Tensor<1>| if index == 0 { tensor } else { tensor.to_device(ctx.device()) };
            if index > 0 && ctx.interconnect.is_some() {
                others.push(gradients);
            } else {
                gradients.into_present().for_each(|(parameter, sum)| tensors.add(parameter, here(sum)));
            }
            if let Some([_, before]) = buffers.as_ref().filter(|_| weight > 0.0) {
                let after = replica.tensors(Parameter::is_buffer).into_present();
                for ((buffer, after), (_, before)) in after.zip(before.clone().into_present()) {
                    tensors.add(buffer, (here(after) - before).mul_scalar(weight / divisor));
                }
            }
            total_weight += weight;
        }
        Total { tensors, others, weight: total_weight, divisor, buffers: buffers.map(|[own, _]| own) }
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
        let shards = ctx.phases[ctx.phase].shards.as_ref();
        if let (Some(interconnect), None) = (ctx.interconnect.as_deref(), shards) {
            let others = std::mem::take(&mut self.others);
            return add_devices(interconnect, &ctx.lanes, &mut self.tensors, others, is_present);
        }
        if ctx.ranks.size == 1 {
            return Ok(());
        }
        let Tensors { layout, values, .. } = &mut self.tensors;
        let indices: Vec<_> = (0..is_present.len()).filter(|&index| is_present[index]).collect();
        for &index in &indices {
            let parameter = &layout.parameters[index];
            let zeros =
                || Tensor::zeros([parameter.elements()], (ctx.home(parameter.path()), parameter.dtype));
            values[index].get_or_insert_with(|| crate::precision::widen(zeros()));
        }
        match shards {
            Some(shards) => sharding::scatter(ctx, shards, &mut self.tensors),
            None => self.tensors.exchange(&indices, |sums| ctx.ranks.all_reduce(sums)),
        }
    }

    /// Updates the model's buffers, and returns the mean gradients unless every slice was skipped or
    /// f16 overflowed. All ranks hold the same sum, so they decide alike.
    pub(super) fn into_mean(self, ctx: &mut Context) -> Result<Option<Tensors>> {
        let Self { mut tensors, weight, divisor, buffers, .. } = self;
        if weight > 0.0 && weight != divisor {
            ctx.lanes[0].run(|| tensors.update(|_, sum| sum.mul_scalar(divisor / weight)));
        }
        let is_usable = weight > 0.0 && !has_overflowed(ctx, &tensors)?;
        if let Some(mut buffers) = buffers {
            for (buffer, change) in buffers.values.iter_mut().zip(&mut tensors.values) {
                if let (Some(value), Some(change)) =
                    (buffer.clone(), change.take_if(|_| buffer.is_some() && is_usable))
                {
                    *buffer = Some(value + change);
                }
            }
            ctx.model.set_tensors(&buffers);
        }
        Ok(is_usable.then_some(tensors))
    }
}

/// Adjusts the loss scale, if there is one. This is f16's one wait for the device in each step.
fn has_overflowed(ctx: &mut Context, mean: &Tensors) -> Result<bool> {
    let Some(scale) = ctx.phases[ctx.phase].loss_scale else { return Ok(false) };
    let is_finite = ctx.norm(mean)?.is_none_or(|norm| norm.into_scalar::<f32>().is_finite());
    let scale = ctx.phases[ctx.phase].loss_scale.insert(scale);
    if is_finite {
        *scale = scale.after_clean_step();
        return Ok(false);
    }
    *scale = scale.after_overflow().ok_or_else(|| Error::Anomaly {
        step: ctx.progress.global_step + 1,
        what: format!(
            "even at the least loss scale, the gradient of `{}`",
            mean.first_non_finite().unwrap_or("the model")
        ),
    })?;
    Ok(true)
}
