//! Gradient clipping, on the device. burn's own clips each tensor's norm separately.

use crate::Tensors;
use crate::options::ClipAlgorithm;

pub(crate) fn clip(gradients: &mut Tensors, algorithm: ClipAlgorithm, limit: f64) {
    match algorithm {
        ClipAlgorithm::Value => gradients.update(|_, gradient| gradient.clamp(-limit, limit)),
        ClipAlgorithm::Norm => {
            let Some(norm) = gradients.norm() else { return };
            // PyTorch's guard against a norm of 0.
            let factor = norm.add_scalar(1e-6).recip().mul_scalar(limit).clamp_max(1.0);
            gradients.update(|_, gradient| gradient * factor.clone());
        }
    }
}
