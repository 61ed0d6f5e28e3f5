//! Adam and AdamW.

use burn::backend::Flex;
use burn::backend::flex::FlexTensor;
use burn::optim::{AdamState, AdaptiveMomentumState};
use burn::tensor::{Device, Tensor};
use fulmen_core::optim::AdamSettings;

use super::{Pass, Rule, storage};

impl Rule for AdamSettings {
    type State<const D: usize> = AdamState<D>;

    fn step<const D: usize>(&self, lr: f64, pass: &mut Pass, state: Option<AdamState<D>>) -> AdamState<D> {
        let (time, mut moments) = match state.map(|state| state.momentum) {
            Some(old) => (old.time + 1, [old.moment_1, old.moment_2].map(storage)),
            None => (1, [pass.zeros(), pass.zeros()]),
        };
        Update::new(self, lr, time).apply(pass, &mut moments);
        let [first, second] = moments.map(Tensor::from_primitive::<Flex>);
        AdamState::new(AdaptiveMomentumState::new(time, first, second))
    }

    fn to_device<const D: usize>(state: AdamState<D>, device: &Device) -> AdamState<D> {
        AdamState::new(state.momentum.to_device(device))
    }
}

/// The scalars of one update, rounded as burn rounds them.
#[derive(Clone, Copy)]
struct Update {
    lr: f32,
    betas: (f32, f32),
    epsilon: f32,
    corrections: (f32, f32),
    decay: Decay,
}

#[derive(Clone, Copy)]
enum Decay {
    /// Adam adds this multiple of the weight to the gradient.
    Penalty(f32),
    /// AdamW multiplies the weight by this.
    Shrink(f32),
}

impl Update {
    fn new(settings: &AdamSettings, lr: f64, time: usize) -> Self {
        let betas = (settings.betas.0 as f32, settings.betas.1 as f32);
        let decay = settings.weight_decay as f32;
        Self {
            lr: lr as f32,
            betas,
            epsilon: settings.epsilon as f32,
            corrections: (1.0 - betas.0.powi(time as i32), 1.0 - betas.1.powi(time as i32)),
            decay: if settings.is_decoupled {
                Decay::Shrink((1.0 - lr * f64::from(decay)) as f32)
            } else {
                Decay::Penalty(decay)
            },
        }
    }

    fn apply(self, pass: &mut Pass, [first, second]: &mut [FlexTensor; 2]) {
        pass.gradient.sweep(
            [&mut pass.weight, first, second],
            pass.working_copy.as_mut(),
            #[inline(always)]
            move |[weights, firsts, seconds], gradients| {
                self.apply_to_piece(weights, firsts, seconds, gradients);
                0.0
            },
        );
    }

    #[inline(always)]
    fn apply_to_piece(self, weights: &mut [f32], firsts: &mut [f32], seconds: &mut [f32], gradients: &[f32]) {
        let Self { lr, betas, epsilon, corrections, decay } = self;
        let elements = weights.iter_mut().zip(firsts).zip(seconds).zip(gradients);
        let moments = |first: &mut f32, second: &mut f32, gradient: f32| {
            *first = *first * betas.0 + gradient * (1.0 - betas.0);
            *second = *second * betas.1 + gradient * gradient * (1.0 - betas.1);
        };
        match decay {
            Decay::Shrink(factor) => {
                for (((weight, first), second), &gradient) in elements {
                    moments(first, second, gradient);
                    let change = (*first / corrections.0) / ((*second / corrections.1).sqrt() + epsilon);
                    *weight = *weight * factor - change * lr;
                }
            }
            Decay::Penalty(penalty) => {
                let root = corrections.1.sqrt();
                for (((weight, first), second), &gradient) in elements {
                    moments(
                        first,
                        second,
                        if penalty > 0.0 { *weight * penalty + gradient } else { gradient },
                    );
                    *weight -= *first * (root / corrections.0) / (second.sqrt() + epsilon * root) * lr;
                }
            }
        }
    }
}
