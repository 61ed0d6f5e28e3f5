//! SGD.

use burn::backend::flex::FlexTensor;
use fulmen_core::internal::SgdSettings;

use super::Pass;

pub(super) fn step(settings: &SgdSettings, lr: f64, pass: &mut Pass, moments: &mut Vec<FlexTensor>) {
    let (lr, momentum, penalty, nesterov) =
        (lr as f32, settings.momentum as f32, settings.decay as f32, settings.nesterov);
    let decayed = move |weight: f32, gradient: f32| {
        if penalty > 0.0 { weight * penalty + gradient } else { gradient }
    };
    if settings.momentum == 0.0 {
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
        return;
    }
    let is_first = moments.is_empty();
    moments.resize_with(1, || pass.zeros());
    pass.gradient.sweep(
        [&mut pass.weight, &mut moments[0]],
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
}
