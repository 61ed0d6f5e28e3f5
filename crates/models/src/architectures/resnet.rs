//! ResNet, under the names that timm and torchvision use.

use anyhow::{Result, bail, ensure};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::FloatDType;
use fulmen_core::pipeline::Stages;
use fulmen_kernels::Tuned;
use fulmen_kernels::internal::batch_norm_layer;
use fulmen_kernels::ops;

use crate::architecture::in_layers;
use crate::{Architecture, ModelConfig, Naming};

/// transformers' `ResNetForImageClassification`, and timm's `resnet18`, `34`, `50`, `101` and `152`.
#[derive(Module, Debug)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    pool: MaxPool2d,
    layer1: Vec<Block>,
    layer2: Vec<Block>,
    layer3: Vec<Block>,
    layer4: Vec<Block>,
    /// `None` if the model has no labels.
    fc: Option<Linear>,
    width: usize,
}

#[derive(Module, Debug)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    /// Only a bottleneck has these two.
    conv3: Option<Conv2d>,
    bn3: Option<BatchNorm>,
    downsample: Option<Downsample>,
}

#[derive(Module, Debug)]
struct Downsample {
    conv: Conv2d,
    bn: BatchNorm,
}

impl Block {
    fn new(from: usize, to: usize, stride: usize, is_bottleneck: bool, device: &Device) -> Self {
        let norm = |channels| BatchNormConfig::new(channels).init(device);
        let conv = |channels, kernel, stride| convolution(channels, kernel, stride, device);
        let inner = if is_bottleneck { to / 4 } else { to };
        Self {
            conv1: if is_bottleneck { conv([from, inner], 1, 1) } else { conv([from, inner], 3, stride) },
            bn1: norm(inner),
            conv2: conv([inner, inner], 3, if is_bottleneck { stride } else { 1 }),
            bn2: norm(inner),
            conv3: is_bottleneck.then(|| conv([inner, to], 1, 1)),
            bn3: is_bottleneck.then(|| norm(to)),
            downsample: (from != to || stride != 1)
                .then(|| Downsample { conv: conv([from, to], 1, stride), bn: norm(to) }),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        ops::recomputable(self, x, Self::compute)
    }

    fn compute(&self, x: Tensor<4>) -> Tensor<4> {
        let shortcut = self.downsample.iter().fold(x.clone(), |x, Downsample { conv, bn }| {
            batch_norm_layer(bn, conv.tuned(x), None, false, true)
        });
        let branch = conv_norm_relu(&self.conv1, &self.bn1, x, None);
        match self.conv3.as_ref().zip(self.bn3.as_ref()) {
            Some((conv, bn)) => {
                conv_norm_relu(conv, bn, conv_norm_relu(&self.conv2, &self.bn2, branch, None), Some(shortcut))
            }
            None => conv_norm_relu(&self.conv2, &self.bn2, branch, Some(shortcut)),
        }
    }
}

/// These weights were trained with PyTorch's batch norm, whose running variance is unbiased.
fn conv_norm_relu(conv: &Conv2d, norm: &BatchNorm, x: Tensor<4>, shortcut: Option<Tensor<4>>) -> Tensor<4> {
    batch_norm_layer(norm, conv.tuned(x), shortcut, true, true)
}

fn convolution(channels: [usize; 2], kernel: usize, stride: usize, device: &Device) -> Conv2d {
    let config = Conv2dConfig::new(channels, [kernel; 2]).with_stride([stride; 2]).with_bias(false);
    config.with_padding(padding(kernel / 2)).init(device)
}

fn padding(pixels: usize) -> PaddingConfig2d {
    PaddingConfig2d::Explicit(pixels, pixels, pixels, pixels)
}

impl ResNet {
    /// From normalized `[batch, channels, height, width]` images to `[batch, labels]` logits in f32. With no
    /// labels it gives the pooled features, in the model's type.
    pub fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        self.head(self.layers().into_iter().flatten().fold(self.stem(images), |x, block| block.forward(x)))
    }

    /// `forward` in stages, for `Task::configure_stages`. `images` gives a batch's images, in any float type.
    pub fn stages<B: 'static>(&self, images: fn(&B) -> Tensor<4>) -> Stages<Self, B> {
        let input = Stages::with_input(move |batch, dtype| images(batch).cast(dtype));
        let mut stages = input.stage("conv1", |model: &Self, x| Ok(model.stem(x))).owning("bn1");
        let blocks = self.layers().into_iter().enumerate();
        let mut blocks: Vec<_> =
            blocks.flat_map(|(layer, all)| (0..all.len()).map(move |index| (layer, index))).collect();
        let name = |(layer, index)| format!("layer{}.{index}", layer + 1);
        let last = blocks.pop().expect("there is a block");
        for at in blocks {
            stages = stages.stage(name(at), move |model, x| Ok(model.layers()[at.0][at.1].forward(x)));
        }
        let stages = stages
            .stage(name(last), move |model, x| Ok(model.head(model.layers()[last.0][last.1].forward(x))));
        if self.fc.is_some() { stages.owning("fc") } else { stages }.build()
    }

    /// The number of pooled features.
    pub fn width(&self) -> usize {
        self.width
    }

    fn layers(&self) -> [&[Block]; 4] {
        [&self.layer1, &self.layer2, &self.layer3, &self.layer4]
    }

    fn stem(&self, images: Tensor<4>) -> Tensor<4> {
        self.pool.tuned(conv_norm_relu(&self.conv1, &self.bn1, images, None))
    }

    fn head(&self, maps: Tensor<4>) -> Tensor<2> {
        let features = maps.flatten::<3>(2, 3).mean_dim(2).flatten(1, 2);
        self.fc.iter().fold(features, |features, fc| fc.tuned(features).cast(FloatDType::F32))
    }
}

/// The blocks in each layer, their output channels, and whether they are bottlenecks.
fn layers(config: &ModelConfig) -> Result<(Vec<usize>, Vec<usize>, bool)> {
    config
        .require_type("ResNet", &["resnet", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"])?;
    let (narrow, wide) = (vec![64, 128, 256, 512], vec![256, 512, 1024, 2048]);
    Ok(match config.model_type() {
        "resnet18" => (vec![2, 2, 2, 2], narrow, false),
        "resnet34" => (vec![3, 4, 6, 3], narrow, false),
        "resnet50" => (vec![3, 4, 6, 3], wide, true),
        "resnet101" => (vec![3, 4, 23, 3], wide, true),
        "resnet152" => (vec![3, 8, 36, 3], wide, true),
        _ => {
            let is_bottleneck = match config.get("layer_type", "bottleneck".to_owned())?.as_str() {
                "basic" => false,
                "bottleneck" => true,
                other => bail!("layer_type = {other:?} is not supported; it must be basic or bottleneck"),
            };
            (config.get("depths", vec![3, 4, 6, 3])?, config.get("hidden_sizes", wide)?, is_bottleneck)
        }
    })
}

impl Architecture for ResNet {
    const HEAD: &[&str] = &["fc"];

    fn from_config(config: &ModelConfig, device: &Device) -> Result<Self> {
        let (depths, widths, is_bottleneck) = layers(config)?;
        ensure!(
            depths.len() == widths.len()
                && (1..=4).contains(&depths.len())
                && depths.iter().all(|depth| (1..=1000).contains(depth))
                && widths.iter().all(|width| (4..=1 << 16).contains(width)),
            "depths = {depths:?} with hidden_sizes = {widths:?} is not supported; there must be 1 to 4 of each"
        );
        config.require("hidden_act", "relu")?;
        config.require("downsample_in_bottleneck", false)?;
        config.require("global_pool", "avg")?;
        config.require("model_args", serde_json::Map::new())?;
        let (stem, labels) = (config.size("embedding_size", 64)?, config.num_labels()?);
        let (mut width, halves_first) = (stem, config.get("downsample_in_first_stage", false)?);
        let [layer1, layer2, layer3, layer4] = [0, 1, 2, 3].map(|layer| {
            let block = |index| {
                let stride = if index == 0 && (layer > 0 || halves_first) { 2 } else { 1 };
                Block::new(
                    std::mem::replace(&mut width, widths[layer]),
                    widths[layer],
                    stride,
                    is_bottleneck,
                    device,
                )
            };
            (0..depths.get(layer).copied().unwrap_or(0)).map(block).collect()
        });
        Ok(Self {
            conv1: convolution([config.size("num_channels", 3)?, stem], 7, 2, device),
            bn1: BatchNormConfig::new(stem).init(device),
            pool: MaxPool2dConfig::new([3, 3]).with_strides([2, 2]).with_padding(padding(1)).init(),
            layer1,
            layer2,
            layer3,
            layer4,
            fc: (labels > 0).then(|| LinearConfig::new(width, labels).init(device)),
            width,
        })
    }

    fn naming(config: &ModelConfig) -> Naming {
        let owned =
            |pairs: &[(&str, &str)]| Vec::from_iter(pairs.iter().map(|&(a, b)| (a.to_owned(), b.to_owned())));
        if config.model_type() != "resnet" {
            let renames = owned(&[("downsample.conv", "downsample.0"), ("downsample.bn", "downsample.1")]);
            return Naming { renames, ..Naming::default() };
        }
        let modules = [
            ("conv1", "layer.0.convolution"),
            ("bn1", "layer.0.normalization"),
            ("conv2", "layer.1.convolution"),
            ("bn2", "layer.1.normalization"),
            ("conv3", "layer.2.convolution"),
            ("bn3", "layer.2.normalization"),
            ("downsample.conv", "shortcut.convolution"),
            ("downsample.bn", "shortcut.normalization"),
        ];
        let of_layer = |index| {
            in_layers(&format!("layer{}", index + 1), &format!("encoder.stages.{index}.layers"), &modules)
        };
        // The blocks come first, or their `conv1` would be taken for the stem's.
        let others = owned(&[
            ("conv1", "embedder.embedder.convolution"),
            ("bn1", "embedder.embedder.normalization"),
            ("fc", "classifier.1"),
        ]);
        Naming {
            class: Some("ResNetForImageClassification"),
            prefix: "resnet",
            outside_prefix: &["classifier"],
            renames: (0..4).flat_map(of_layer).chain(others).collect(),
            ..Naming::default()
        }
    }
}
