//! Normalization layers.

use burn::module::{Content, DisplaySettings, ModuleDisplay, Param};
use burn::nn::{BatchNorm, LayerNorm, RmsNorm};
use burn::tensor::Tensor;

use crate::Tuned;
use crate::cpu::Epilogue;
use crate::ops::{self, Normalized, Statistics};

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
        batch_norm_layer(self, input, None, false, false)
    }
}

/// The layer's output plus the `shortcut`, through a ReLU if it `has_relu`. burn's running variance is biased, and
/// PyTorch's `is_unbiased`.
#[track_caller]
pub fn batch_norm_layer<const D: usize>(
    layer: &BatchNorm,
    x: Tensor<D>,
    shortcut: Option<Tensor<D>>,
    has_relu: bool,
    is_unbiased: bool,
) -> Tensor<D> {
    let (device, parameters) = (x.device(), [layer.gamma.val(), layer.beta.val()]);
    let (running, count) =
        ([&layer.running_mean, &layer.running_var], x.shape().num_elements() / layer.gamma.dims()[0]);
    let normalize = |given| {
        ops::normalize("batch_norm", x, parameters, given, layer.epsilon, Epilogue { shortcut, has_relu })
    };
    let Some(checkpointing) =
        device.gradient_checkpointing_strategy().filter(|_| layer.training.is_enabled())
    else {
        let [mean, variance] = running.map(|it| it.value().to_device(&device));
        return normalize(Some(Statistics { mean, variance })).output;
    };
    let Normalized { output, statistics: Statistics { mean, variance }, shared_count } = normalize(None);
    let variance = match shared_count {
        _ if !is_unbiased => variance,
        Some(count) => variance * (count.clone() / (count - 1.0).clamp_min(1.0)),
        None => variance * (count as f64 / (count as f64 - 1.0).max(1.0)),
    };
    for (running, batch) in running.into_iter().zip([mean, variance]) {
        let old = running.value_sync().to_device(&device);
        let dtype = old.dtype();
        let new = old.cast(batch.dtype()) * (1.0 - layer.momentum) + batch * layer.momentum;
        // With autodiff, as `forward` leaves it. That is how the trainer recognizes an update in 16 bits.
        running
            .update(new.cast(dtype).autodiff().with_gradient_checkpointing_strategy(checkpointing).detach());
    }
    output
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
