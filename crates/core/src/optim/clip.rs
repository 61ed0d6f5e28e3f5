//! Gradient clipping, on the device. burn's own clips each tensor's norm separately.

use crate::error::Result;
use crate::options::ClipAlgorithm;
use crate::{Context, Tensors};

/// A collective, when the gradients are sharded.
pub(crate) fn clip(ctx: &Context, gradients: &mut Tensors) -> Result<()> {
    let Some(limit) = ctx.options.gradient_clip_val else { return Ok(()) };
    let lane = &ctx.lanes[0];
    match ctx.options.gradient_clip_algorithm {
        ClipAlgorithm::Value => lane.run(|| gradients.update(|_, gradient| gradient.clamp(-limit, limit))),
        ClipAlgorithm::Norm => {
            let Some(norm) = ctx.norm(gradients)? else { return Ok(()) };
            // PyTorch's guard against a norm of 0.
            let factor = norm.add_scalar(1e-6).recip().mul_scalar(limit).clamp_max(1.0);
            lane.run(|| {
                gradients.update(|_, gradient| {
                    let factor = factor.clone().to_device(&gradient.device());
                    gradient * factor
                })
            });
        }
    }
    Ok(())
}
