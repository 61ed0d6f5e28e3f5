//! Activation layers.

use burn::nn::{Gelu, Relu, SwiGlu};
use burn::tensor::Tensor;

use crate::{Tuned, ops};

impl<const D: usize> Tuned<Tensor<D>> for Relu {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        ops::relu(input)
    }
}

impl<const D: usize> Tuned<Tensor<D>> for Gelu {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        if self.approximate { ops::gelu_tanh(input) } else { ops::gelu(input) }
    }
}

impl<const D: usize> Tuned<Tensor<D>> for SwiGlu {
    type Output = Tensor<D>;

    fn tuned(&self, input: Tensor<D>) -> Tensor<D> {
        ops::swiglu(self.linear_inner.tuned(input.clone()), self.linear_outer.tuned(input))
    }
}
