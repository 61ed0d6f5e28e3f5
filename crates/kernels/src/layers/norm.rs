//! Normalization layers.

use burn::module::{Content, DisplaySettings, ModuleDisplay, Param};
use burn::nn::{BatchNorm, LayerNorm, RmsNorm};
use burn::tensor::Tensor;

use crate::Tuned;
use crate::ops::{self, Statistics};

impl<const D: usize> Tuned<Tensor<D>> for LayerNorm {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        match epsilon(self) {
            Some(epsilon) => {
                ops::layer_norm(input, self.gamma.val(), self.beta.as_ref().map(Param::val), epsilon)
            }
            None => self.forward(input),
        }
    }
}

/// Parses the layer's printed description, because burn's field is private.
fn epsilon(layer: &LayerNorm) -> Option<f64> {
    let description = layer.custom_content(Content::new(DisplaySettings::new()))?;
    description.attributes.iter().find(|attribute| attribute.name == "epsilon")?.value.parse().ok()
}

impl<const D: usize> Tuned<Tensor<D>> for RmsNorm {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        ops::rms_norm(input, self.gamma.val(), self.epsilon)
    }
}

/// Like `forward`, it uses the batch's statistics and updates the running ones only under autodiff and unless frozen.
impl<const D: usize> Tuned<Tensor<D>> for BatchNorm {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        let (device, weight, bias) = (input.device(), self.gamma.val(), self.beta.val());
        let Some(checkpointing) =
            device.gradient_checkpointing_strategy().filter(|_| self.training.is_enabled())
        else {
            let [mean, variance] =
                [&self.running_mean, &self.running_var].map(|it| it.value().to_device(&device));
            return ops::batch_norm_with(input, weight, bias, Statistics { mean, variance }, self.epsilon);
        };
        let (output, batch) = ops::batch_norm(input, weight, bias, self.epsilon);
        for (running, batch) in [(&self.running_mean, batch.mean), (&self.running_var, batch.variance)] {
            let old = running.value_sync().to_device(&device);
            let dtype = old.dtype();
            let new = old.cast(batch.dtype()) * (1.0 - self.momentum) + batch * self.momentum;
            // With autodiff, as `forward` leaves it. That is how the trainer recognizes an update in 16 bits.
            running.update(
                new.cast(dtype).autodiff().with_gradient_checkpointing_strategy(checkpointing).detach(),
            );
        }
        output
    }
}

#[cfg(test)]
mod tests {
    use burn::nn::LayerNormConfig;
    use burn::tensor::Device;

    /// If the parsing broke, every layer would silently fall back to burn.
    #[test]
    fn burn_tells_the_epsilon() {
        let layer = LayerNormConfig::new(3).with_epsilon(1.25e-12).init(&Device::flex());
        assert_eq!(super::epsilon(&layer), Some(1.25e-12));
    }
}
