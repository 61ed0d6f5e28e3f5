//! The two classifiers, as one plain burn module.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{Dropout, DropoutConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use fulmen::kernels::Tuned;
use fulmen::ops::relu;

#[derive(Module, Debug)]
pub(crate) struct Net {
    convolutions: Vec<Conv2d>,
    pool: MaxPool2d,
    hidden: Vec<Linear>,
    dropout: Dropout,
    output: Linear,
}

impl Net {
    /// 784-512-256-10 on Fashion-MNIST.
    pub(crate) fn mlp([height, width]: [usize; 2], classes: usize, dropout: f64, device: &Device) -> Self {
        Self::new(&[], &[height * width, 512, 256], classes, dropout, device)
    }

    /// Two 3×3 convolutions that each halve the image, and then 3136-128-10 on Fashion-MNIST.
    pub(crate) fn cnn([height, width]: [usize; 2], classes: usize, dropout: f64, device: &Device) -> Self {
        Self::new(&[1, 32, 64], &[64 * (height / 4) * (width / 4), 128], classes, dropout, device)
    }

    fn new(channels: &[usize], widths: &[usize], classes: usize, dropout: f64, device: &Device) -> Self {
        let convolution = |&pair| Conv2dConfig::new(pair, [3, 3]).with_padding(PaddingConfig2d::Same);
        Self {
            convolutions: channels.array_windows().map(|pair| convolution(pair).init(device)).collect(),
            pool: MaxPool2dConfig::new([2, 2]).init(),
            hidden: widths
                .array_windows()
                .map(|&[from, to]| LinearConfig::new(from, to).init(device))
                .collect(),
            dropout: DropoutConfig::new(dropout).init(),
            output: LinearConfig::new(widths[widths.len() - 1], classes).init(device),
        }
    }

    /// From `[items, 1, height, width]` to `[items, classes]` logits.
    pub(crate) fn forward(&self, pixels: Tensor<4>) -> Tensor<2> {
        // Pooling and ReLU commute, and this order leaves ReLU a quarter of the work.
        let maps = self.convolutions.iter().fold(pixels, |x, layer| relu(self.pool.tuned(layer.tuned(x))));
        let dense = |x, layer: &Linear| self.dropout.forward(relu(layer.tuned(x)));
        self.output.tuned(self.hidden.iter().fold(maps.flatten(1, 3), dense))
    }
}
