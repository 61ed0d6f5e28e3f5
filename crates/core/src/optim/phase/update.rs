//! A phase's step of its optimizers.

use std::ops::Range;

use burn::tensor::kind::BridgeTensor;
use burn::tensor::{DType, Distribution, Tensor};

use super::Phase;
use crate::model::{Model, flatten_any, unflatten};
use crate::precision::{is_half, round_stochastically, widen};
use crate::seed::{self, Purpose};
use crate::update_kernels::{Clip, Update, Weight};
use crate::{Parameter, Progress, Tensors};

impl Phase {
    /// Updates the parameters that have a gradient. The others stay as they are, weight decay or not.
    ///
    /// A 16-bit weight is updated in f32, with f32 state, and rounded once: at random if there is a
    /// `rounding_seed`, for which the caller must hold the generator's lock.
    pub(crate) fn update(
        &mut self,
        model: &mut Model,
        mut gradients: Tensors,
        clip: Option<Clip<Tensor<1>>>,
        progress: &Progress,
        rounding_seed: Option<u64>,
    ) {
        let (factor, layout, kernels) =
            (self.factor(progress), gradients.layout.clone(), gradients.kernels());
        let is_due: Vec<_> =
            (0..self.membership.len()).map(|index| gradients.has(index) && self.owns(index)).collect();
        let part = model.part();
        let mut working_copies = model.take_working_copies();
        model.rewrite(&|index| is_due[index], &mut |index, weight| {
            let group = &self.groups[self.membership[index].expect("it is due")];
            let parameter = &layout.parameters[index];
            let (shape, dtype, lr) =
                (&Model::stored_shape(part, parameter)[..], parameter.dtype, group.lr * factor);
            let (state, mut working_copy) = (self.states[index].take(), working_copies.take(index));
            let weight = match (is_half(dtype), &kernels) {
                (false, _) => weight,
                (true, None) => unflatten(widen(flatten_any(weight, shape.len())), shape),
                (true, Some(kernels)) => {
                    let is_rounded_to_nearest = dtype == DType::BF16 && rounding_seed.is_none();
                    working_copy = is_rounded_to_nearest.then(|| weight.clone());
                    kernels.cast(Tensor::from_bridge(weight), DType::F32.into()).into_bridge()
                }
            };
            let Weight { exact, working_copy } = if let Some(fused) = &group.fused {
                let (gradient, scale) = gradients.take_unscaled(index);
                let weight = Weight { exact: weight, working_copy };
                let update = Update { lr, weight, gradient, scale, clip: clip.as_ref().map(Clip::read) };
                let (weight, state) = fused.step_fused(shape.len(), update, state);
                self.states[index] = Some(state);
                weight
            } else {
                let gradient =
                    clip.iter().fold(gradients.take_at(index), |gradient, clip| clip.apply(gradient));
                let (exact, state) =
                    group.optimizer.step_dyn(shape.len(), lr, weight, unflatten(gradient, shape), state);
                self.states[index] = state;
                Weight { exact, working_copy: None }
            };
            if !is_half(dtype) {
                working_copies.set(index, working_copy);
                return exact;
            }
            // A seed for each parameter, so that it does not matter which rank updates which.
            let seed = rounding_seed.map(|seed| seed::derive(seed, Purpose::Rounding, &[index as u64]));
            working_copy.unwrap_or_else(|| round(exact, shape, (parameter, gradients.range(parameter)), seed))
        });
        model.restore_working_copies(working_copies);
        self.updates += 1;
    }
}

/// `exact` is this `range` of the `parameter`.
fn round(
    exact: BridgeTensor,
    shape: &[usize],
    (parameter, range): (&Parameter, Range<usize>),
    seed: Option<u64>,
) -> BridgeTensor {
    let (exact, dtype) = (flatten_any(exact, shape.len()), parameter.dtype);
    let Some(seed) = seed else { return unflatten(exact.cast(dtype), shape) };
    exact.device().seed(seed);
    // A shard draws for the whole parameter, so that the number of ranks changes nothing.
    let uniform =
        Tensor::random([parameter.elements()], Distribution::Default, (&exact.device(), exact.dtype()));
    unflatten(round_stochastically(exact, dtype.into(), uniform.slice(range)), shape)
}
