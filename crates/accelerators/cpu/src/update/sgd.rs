//! SGD.

use burn::backend::Flex;
use burn::optim::{RecordState, StateSink, StateSource};
use burn::tensor::{Device, Tensor};
use fulmen_core::internal::SgdSettings;

use super::{Pass, Rule, storage};

/// What burn's SGD calls the velocity, which its state keeps private.
const VELOCITY: &str = "momentum.velocity";

#[derive(Clone)]
pub(super) struct Velocity<const D: usize>(Option<Tensor<D>>);

impl<const D: usize> RecordState for Velocity<D> {
    fn state_flatten(&self, prefix: &str, sink: &mut StateSink) {
        self.0.iter().for_each(|velocity| sink.push_tensor(prefix, VELOCITY, velocity.to_data()));
    }

    fn state_unflatten(prefix: &str, source: &mut StateSource, device: &Device) -> Option<Self> {
        Some(Self(source.take_tensor(prefix, VELOCITY).map(|data| Tensor::from_data(data, device))))
    }
}

impl Rule for SgdSettings {
    type State<const D: usize> = Velocity<D>;

    fn step<const D: usize>(&self, lr: f64, pass: &mut Pass, state: Option<Velocity<D>>) -> Velocity<D> {
        let (lr, momentum, penalty, nesterov) =
            (lr as f32, self.momentum as f32, self.decay as f32, self.nesterov);
        let decayed = move |weight: f32, gradient: f32| {
            if penalty > 0.0 { weight * penalty + gradient } else { gradient }
        };
        let old = state.and_then(|state| state.0);
        if self.momentum == 0.0 {
            pass.gradient.sweep(
                [&mut pass.weight],
                pass.working_copy.as_mut(),
                #[inline(always)]
                move |[weights], gradients| {
                    for (weight, &gradient) in weights.iter_mut().zip(gradients) {
                        *weight -= decayed(*weight, gradient) * lr;
                    }
                    0.0
                },
            );
            return Velocity(old);
        }
        let is_first = old.is_none();
        let mut velocity = old.map_or_else(|| pass.zeros(), storage);
        pass.gradient.sweep(
            [&mut pass.weight, &mut velocity],
            pass.working_copy.as_mut(),
            #[inline(always)]
            move |[weights, velocities], gradients| {
                for ((weight, velocity), &gradient) in weights.iter_mut().zip(velocities).zip(gradients) {
                    let gradient = decayed(*weight, gradient);
                    *velocity = if is_first { gradient } else { gradient + *velocity * momentum };
                    *weight -= if nesterov { *velocity * momentum + gradient } else { *velocity } * lr;
                }
                0.0
            },
        );
        Velocity(Some(Tensor::from_primitive::<Flex>(velocity)))
    }

    fn to_device<const D: usize>(state: Velocity<D>, device: &Device) -> Velocity<D> {
        Velocity(state.0.map(|velocity| velocity.to_device(device)))
    }
}
