//! Linear layers.

use burn::module::Param;
use burn::nn::Linear;
use burn::tensor::{FloatDType, Int, Tensor};
use fulmen_autodiff::internal::Intercept;
use fulmen_fused::kernels_of;

use crate::Tuned;
use crate::ops::{self, CrossEntropy};

impl<const D: usize> Tuned<Tensor<D>> for Linear {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        ops::linear(input, &self.weight, self.bias.as_ref().map(Param::val))
    }
}

/// The layer between two reshapes as one operation, if the device has that and the weights are plain.
pub(super) fn fused_linear<const D: usize, const E: usize>(
    layer: &Linear,
    x: &Tensor<D>,
    shape: [usize; E],
) -> Option<Tensor<E>> {
    let Linear { weight, bias } = layer;
    let is_plain = weight.adapter().is_none() && weight.reparameterization::<Intercept>().is_none();
    kernels_of(x.device()).filter(|_| is_plain)?;
    let (weight, bias) = (weight.val(), bias.as_ref().map(Param::val));
    let fits = |dtype| dtype == x.dtype();
    (fits(weight.dtype()) && bias.iter().all(|bias| fits(bias.dtype())))
        .then(|| ops::fused_product(x, &ops::Factor::new(weight), bias.as_ref(), shape))?
}

/// The mean cross-entropy of `layer.forward(x)` against the classes in `targets`, in f32.
///
/// It is [`ops::linear_cross_entropy`] with no ignored target and no smoothing.
pub fn linear_cross_entropy(layer: &Linear, x: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
    let options = CrossEntropy { ignore_index: None, ..CrossEntropy::default() };
    let bias = layer.bias.as_ref().map(Param::val);
    ops::linear_cross_entropy(x, &layer.weight, bias, targets, options).mean.cast(FloatDType::F32)
}
