//! A phase's step of its optimizers.

use std::ops::Range;

use burn::tensor::kind::BridgeTensor;
use burn::tensor::{Distribution, FloatDType, Tensor};
use fulmen_autodiff::internal::{Erased, flat};
use fulmen_fused::separate;

use super::{BuiltGroup, Phase};
use crate::model::{Model, WorkingCopies, unflatten};
use crate::optim::fused::Moments;
use crate::precision::{is_half, round_stochastically, widen};
use crate::seed::{self, Purpose};
use crate::update_kernels::{Clip, FusedRule, Update, Updated};
use crate::{Parameter, Progress, Tensors};

/// What the parameters of one update share.
struct Pass {
    gradients: Tensors,
    clip: Option<Clip<Tensor<1>>>,
    /// It multiplies each group's rate.
    factor: f64,
    working_copies: WorkingCopies,
}

impl Phase {
    /// Updates the parameters that have a gradient. The others stay as they are, weight decay or not.
    ///
    /// A 16-bit weight is updated in f32, with f32 state, and rounded once: at random if there is a
    /// `rounding_seed`.
    pub(crate) fn update(
        &mut self,
        model: &mut Model,
        gradients: Tensors,
        clip: Option<Clip<Tensor<1>>>,
        progress: &Progress,
        rounding_seed: Option<u64>,
    ) {
        let layout = gradients.layout.clone();
        // Whether the kernels make all of a parameter's update, if it is due for one.
        let is_fused = |index: usize| {
            let is_rounded_at_random = rounding_seed.is_some() && is_half(layout.parameters[index].dtype);
            let is_due = gradients.has(index) && self.owns(index);
            is_due.then(|| self.group_of(index).fused.is_some() && !is_rounded_at_random)
        };
        let is_fused: Vec<_> = (0..self.membership.len()).map(is_fused).collect();
        let (factor, working_copies) = (self.factor(progress), model.take_working_copies());
        let mut pass = Pass { gradients, clip, factor, working_copies };
        self.separate_idle(model, &mut pass, &is_fused);

        if is_fused.contains(&Some(true)) {
            model.rewrite_together(&|index| is_fused[index] == Some(true), |all| {
                self.step_fused(&mut pass, all)
            });
        }
        if is_fused.contains(&Some(false)) {
            model.rewrite(&|index| is_fused[index] == Some(false), &mut |index, weight| {
                let exact = self.step_in_f32(&mut pass, index, Tensor::from_bridge(weight));
                let parameter = &layout.parameters[index];
                if !is_half(parameter.dtype) {
                    return exact.into_bridge();
                }
                // A seed for each parameter, so that it does not matter which rank updates which.
                let seed = rounding_seed.map(|seed| seed::derive(seed, Purpose::Rounding, &[index as u64]));
                round(exact, (parameter, pass.gradients.range(parameter)), seed)
            });
        }
        model.restore_working_copies(pass.working_copies);
        self.updates += 1;
    }

    /// A parameter that is no longer updated with the others would keep alive all of the buffers that they shared.
    fn separate_idle(&mut self, model: &mut Model, pass: &mut Pass, is_fused: &[Option<bool>]) {
        let Tensors { layout, is_remote, .. } = &pass.gradients;
        // Another rank's weights arrive together too.
        let arrives = |index: usize| {
            is_remote.as_ref().is_some_and(|it| it[index]) && layout.parameters[index].is_trainable()
        };
        let is_joined = (0..is_fused.len()).map(|index| is_fused[index] == Some(true) || arrives(index));
        let before = std::mem::replace(&mut self.was_joined, is_joined.collect());
        let is_idle = Vec::from_iter(before.into_iter().zip(&self.was_joined).map(|(was, is)| was && !is));
        if self.kernels.is_none() || !is_idle.contains(&true) {
            return;
        }
        model.rewrite(&|index| is_idle[index], &mut |index, weight| {
            if let Some(rule) = self.membership[index].and_then(|group| self.groups[group].fused) {
                self.states[index] = self.states[index].take().map(|state| {
                    let (rank, Moments { time, tensors }) = (state.rank(), rule.open(state));
                    rule.close(Moments { time, tensors: tensors.into_iter().map(separate).collect() }, rank)
                });
            }
            let apart = |tensor| separate(Tensor::from_bridge(tensor)).into_bridge();
            let copy = pass.working_copies.take(index).map(apart);
            pass.working_copies.set(index, copy);
            apart(weight)
        });
    }

    fn group_of(&self, parameter: usize) -> &BuiltGroup {
        &self.groups[self.membership[parameter].expect("the phase owns it")]
    }

    /// Gives the new values of the `weights`, whose groups are all fused.
    fn step_fused(&mut self, pass: &mut Pass, weights: Vec<(usize, Erased)>) -> Vec<Erased> {
        let (scale, mut due) = (pass.gradients.deferred_scale(), Vec::with_capacity(weights.len()));
        let update = |(index, weight): (usize, Erased)| {
            let group = self.membership[index].expect("the phase owns it");
            let (rule, lr) =
                (self.groups[group].fused.expect("it is fused"), self.groups[group].lr * pass.factor);
            let Moments { time, tensors } =
                self.states[index].take().map(|it| rule.open(it)).unwrap_or_default();
            due.push((index, rule, time + 1));
            let working_copy = pass.working_copies.take(index).map(Tensor::from_bridge);
            let (values, gradient) =
                (Updated { weight, working_copy, moments: tensors }, pass.gradients.take_unscaled(index));
            Update { group, rule, lr, time: time + 1, values, gradient }
        };
        let updates = weights.into_iter().map(update).collect();
        let kernels = self.kernels.as_ref().expect("a group is fused only with kernels");
        let updated = kernels.update(updates, scale, pass.clip.as_ref());
        let keep =
            |((index, rule, time), Updated { weight, working_copy, moments }): ((usize, FusedRule, _), _)| {
                self.states[index] =
                    Some(rule.close(Moments { time, tensors: moments }, weight.shape().num_dims()));
                pass.working_copies.set(index, working_copy.map(Tensor::into_bridge));
                weight
            };
        due.into_iter().zip(updated).map(keep).collect()
    }

    /// Gives one weight's new value, before it is rounded to 16 bits.
    fn step_in_f32(&mut self, pass: &mut Pass, index: usize, weight: Erased) -> Erased {
        let weight = match &self.kernels {
            Some(kernels) if is_half(weight.dtype()) => kernels.cast(vec![weight], FloatDType::F32).remove(0),
            _ => widen(weight),
        };
        if self.group_of(index).fused.is_some() {
            return self.step_fused(pass, vec![(index, weight)]).remove(0);
        }
        pass.working_copies.take(index);
        let (shape, state) = (weight.shape(), self.states[index].take());
        let gradient =
            pass.clip.iter().fold(pass.gradients.take_at(index), |gradient, clip| clip.apply(gradient));
        let BuiltGroup { optimizer, lr, .. } = self.group_of(index);
        let (weight, state) = optimizer.step_dyn(
            shape.num_dims(),
            lr * pass.factor,
            weight.into_bridge(),
            unflatten(gradient, &shape),
            state,
        );
        self.states[index] = state;
        Tensor::from_bridge(weight)
    }
}

/// `exact` is this `range` of the `parameter`.
fn round(exact: Erased, (parameter, range): (&Parameter, Range<usize>), seed: Option<u64>) -> BridgeTensor {
    let dtype = parameter.dtype;
    let Some(seed) = seed else { return exact.cast(dtype).into_bridge() };
    let (shape, exact) = (exact.shape(), flat(exact));
    let _lock = seed::lock_generator(&exact.device());
    exact.device().seed(seed);
    // A shard draws for the whole parameter, so that the number of ranks changes nothing.
    let uniform =
        Tensor::random([parameter.elements()], Distribution::Default, (&exact.device(), exact.dtype()));
    unflatten(round_stochastically(exact, dtype.into(), uniform.slice(range)), &shape)
}
