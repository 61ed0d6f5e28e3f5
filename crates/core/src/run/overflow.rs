//! Whether a step's gradients fit in f16, and what that does to the loss scale.

use crate::error::{Error, Result};
use crate::precision::LossScale;
use crate::{Context, Tensors};

/// The least number that f16 rounds to infinity.
const BEYOND_F16: f64 = 65520.0;

/// This is f16's one wait for the device in each step.
///
/// Slices are summed in f32, so their mean can be finite where one slice of the whole batch would have
/// overflowed. That counts too, or the loss scale would depend on the cut.
pub(super) fn check(ctx: &Context, mean: &Tensors, scale: LossScale) -> Result<bool> {
    let limit = BEYOND_F16 / scale.factor();
    let norm = ctx.norm(mean)?.map_or(0.0, |norm| norm.into_scalar::<f64>());
    if !norm.is_finite() || norm < limit {
        return Ok(!norm.is_finite());
    }
    let gradients = mean.iter().filter(|(parameter, _)| !parameter.is_buffer());
    let peaks = gradients.map(|(_, gradient)| gradient.clone().abs().max().to_device(ctx.device()));
    let peak = peaks.reduce(|a, b| a.max_pair(b)).map_or(0.0, |peak| peak.into_scalar::<f64>());
    if mean.is_remote.is_some() { ctx.mesh.any(peak >= limit) } else { Ok(peak >= limit) }
}

pub(super) fn adjust(
    ctx: &mut Context,
    mean: &Tensors,
    scale: LossScale,
    has_overflowed: bool,
) -> Result<()> {
    let next = if has_overflowed { scale.after_overflow() } else { Some(scale.after_clean_step()) };
    let next = next.ok_or_else(|| Error::Anomaly {
        step: ctx.progress.global_step + 1,
        what: format!(
            "even at the least loss scale, the gradient of `{}`",
            mean.first_non_finite().unwrap_or("the model")
        ),
    })?;
    ctx.phases[ctx.phase].loss_scale = Some(next);
    Ok(())
}
