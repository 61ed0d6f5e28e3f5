//! Linear layers.

use burn::module::Param;
use burn::nn::Linear;
use burn::tensor::{FloatDType, Int, Tensor};

use crate::Tuned;
use crate::ops::{self, CrossEntropy};

impl<const D: usize> Tuned<Tensor<D>> for Linear {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        ops::linear(input, &self.weight, self.bias.as_ref().map(Param::val))
    }
}

/// The mean cross-entropy of `layer.forward(x)` against the classes in `targets`, in f32.
///
/// It is [`ops::linear_cross_entropy`] with no ignored target and no smoothing.
pub fn linear_cross_entropy(layer: &Linear, x: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
    let options = CrossEntropy { ignore_index: None, ..CrossEntropy::default() };
    let bias = layer.bias.as_ref().map(Param::val);
    ops::linear_cross_entropy(x, &layer.weight, bias, targets, options).mean.cast(FloatDType::F32)
}
