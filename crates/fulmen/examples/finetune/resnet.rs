//! ResNet-18 without its last layer, under the names that timm and torchvision use.

use std::path::Path;

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, PaddingConfig2d};
use burn::tensor::activation::relu;
use fulmen::checkpoint::Load;
use fulmen::prelude::*;

pub(crate) const FEATURES: usize = 512;

#[derive(Module, Debug)]
pub(crate) struct ResNet18 {
    conv1: Conv2d,
    bn1: BatchNorm,
    pool: MaxPool2d,
    layer1: Vec<Block>,
    layer2: Vec<Block>,
    layer3: Vec<Block>,
    layer4: Vec<Block>,
}

impl ResNet18 {
    pub(crate) fn new(device: &Device) -> Self {
        let layer = |from, to| vec![Block::new(from, to, device), Block::new(to, to, device)];
        Self {
            conv1: convolution([3, 64], 7, 2, device),
            bn1: BatchNormConfig::new(64).init(device),
            pool: MaxPool2dConfig::new([3, 3]).with_strides([2, 2]).with_padding(padding(1)).init(),
            layer1: layer(64, 64),
            layer2: layer(64, 128),
            layer3: layer(128, 256),
            layer4: layer(256, FEATURES),
        }
    }

    /// Loads a PyTorch safetensors file, strictly but for its ImageNet classifier.
    pub(crate) fn pretrained(file: &Path, device: &Device) -> Result<Self> {
        let load = Load::from_path(file).pytorch().skip("fc");
        let load = load.rename("downsample.0", "downsample.conv").rename("downsample.1", "downsample.bn");
        Ok(load.into_model(Self::new(device))?.model)
    }

    /// From normalized `[items, 3, height, width]` images to `[items, FEATURES]`.
    pub(crate) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let stem = self.pool.forward(relu(self.bn1.forward(self.conv1.forward(images))));
        let blocks = [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
        blocks.fold(stem, |x, block| block.forward(x)).flatten::<3>(2, 3).mean_dim(2).flatten(1, 2)
    }
}

#[derive(Module, Debug)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    downsample: Option<Downsample>,
}

#[derive(Module, Debug)]
struct Downsample {
    conv: Conv2d,
    bn: BatchNorm,
}

impl Block {
    /// A block that widens the channels also halves the image.
    fn new(from: usize, to: usize, device: &Device) -> Self {
        let norm = || BatchNormConfig::new(to).init(device);
        Self {
            conv1: convolution([from, to], 3, if from == to { 1 } else { 2 }, device),
            bn1: norm(),
            conv2: convolution([to, to], 3, 1, device),
            bn2: norm(),
            downsample: (from != to)
                .then(|| Downsample { conv: convolution([from, to], 1, 2, device), bn: norm() }),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let inner = relu(self.bn1.forward(self.conv1.forward(x.clone())));
        let shortcut = match &self.downsample {
            Some(Downsample { conv, bn }) => bn.forward(conv.forward(x)),
            None => x,
        };
        relu(self.bn2.forward(self.conv2.forward(inner)) + shortcut)
    }
}

fn convolution(channels: [usize; 2], kernel: usize, stride: usize, device: &Device) -> Conv2d {
    let config = Conv2dConfig::new(channels, [kernel; 2]).with_stride([stride; 2]).with_bias(false);
    config.with_padding(padding(kernel / 2)).init(device)
}

fn padding(pixels: usize) -> PaddingConfig2d {
    PaddingConfig2d::Explicit(pixels, pixels, pixels, pixels)
}
