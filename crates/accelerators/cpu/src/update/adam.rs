//! Adam and AdamW.

use burn::backend::flex::FlexTensor;
use fulmen_core::optim::AdamSettings;

use super::Pass;

pub(super) fn step(
    settings: &AdamSettings,
    lr: f64,
    time: usize,
    pass: &mut Pass,
    moments: &mut Vec<FlexTensor>,
) {
    moments.resize_with(2, || pass.zeros());
    Update::new(settings, lr, time).apply(pass, moments.as_mut_array().expect("there are two"));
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
