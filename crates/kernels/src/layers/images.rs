//! Convolution and pooling layers.

use burn::module::Param;
use burn::nn::PaddingConfig2d;
use burn::nn::conv::Conv2d;
use burn::nn::pool::MaxPool2d;
use burn::tensor::Tensor;
use burn::tensor::ops::ConvOptions;

use crate::{Tuned, cpu, ops};

impl Tuned<Tensor<4>> for Conv2d {
    type Output = Tensor<4>;

    fn tuned(&self, input: Tensor<4>) -> Tensor<4> {
        let [.., height, width] = input.dims();
        let padding = padding(&self.padding, [height, width], self.kernel_size, self.stride);
        let options = ConvOptions::new_with_padding(self.stride, padding, self.dilation, self.groups);
        ops::conv2d(input, self.weight.val(), self.bias.as_ref().map(Param::val), options)
    }
}

/// Falls back to burn with `ceil_mode`, or if a window holds only padding.
impl Tuned<Tensor<4>> for MaxPool2d {
    type Output = Tensor<4>;

    fn tuned(&self, input: Tensor<4>) -> Tensor<4> {
        let [.., height, width] = input.dims();
        let padding = padding(&self.padding, [height, width], self.kernel_size, self.stride);
        cpu::axes([height, width], self.kernel_size, self.stride, self.dilation, padding)
            .filter(|_| !self.ceil_mode)
            .and_then(|axes| cpu::max_pool2d(&input, axes))
            .unwrap_or_else(|| self.forward(input))
    }
}

/// What goes before and after each axis.
fn padding(
    config: &PaddingConfig2d,
    input: [usize; 2],
    taps: [usize; 2],
    stride: [usize; 2],
) -> [(usize, usize); 2] {
    match *config {
        PaddingConfig2d::Valid => [(0, 0); 2],
        PaddingConfig2d::Explicit(top, left, bottom, right) => [(top, bottom), (left, right)],
        // burn's formula, which ignores dilation.
        PaddingConfig2d::Same => [0, 1].map(|axis| {
            let last_window = input[axis].saturating_sub(1) / stride[axis] * stride[axis];
            let total = (last_window + taps[axis]).saturating_sub(input[axis]);
            (total / 2, total - total / 2)
        }),
    }
}
