//! The workloads' models and losses, on burn's layers or the tuned ones.

use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLoss;
use burn::nn::pool::MaxPool2dConfig;
use burn::nn::transformer::TransformerEncoderInput;
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::relu;
use fulmen::kernels::{Tuned, linear_cross_entropy};
use fulmen::ops;

use crate::Workload;
use crate::data::{Batch, Dataset, FEATURES, SIDE};
use crate::language_model::LanguageModel;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Layers {
    Tuned,
    Stock,
}

#[derive(Module, Debug)]
pub(crate) enum Model {
    Regression(Linear),
    Classifier(Classifier),
    Language(LanguageModel),
}

#[derive(Module, Debug)]
pub(crate) struct Classifier {
    convolutions: Vec<Conv2d>,
    hidden: Vec<Linear>,
    output: Linear,
}

impl Model {
    pub(crate) fn new(workload: Workload, data: &Dataset, device: &Device) -> Self {
        match (workload, data) {
            (Workload::Gpt, &Dataset::Text { vocabulary, context, .. }) => {
                Self::Language(LanguageModel::gpt(vocabulary, context, [4, 256], device))
            }
            (_, &Dataset::Text { vocabulary, context, .. }) => {
                Self::Language(LanguageModel::fairscale(vocabulary, context, device))
            }
            (Workload::Mlp, _) => Self::Classifier(Classifier::new(&[], &[SIDE * SIDE, 512, 256], device)),
            (Workload::Cnn, _) => Self::Classifier(Classifier::new(&[1, 32, 64], &[3136, 128], device)),
            _ => Self::Regression(LinearConfig::new(FEATURES, 2).init(device)),
        }
    }

    pub(crate) fn loss(&self, batch: Batch, layers: Layers) -> Tensor<1> {
        let (output, x, targets) = match (self, batch) {
            (Self::Regression(layer), Batch::Rows(x, y)) => {
                return (linear(layer, x, layers) - y).square().mean();
            }
            (Self::Classifier(model), Batch::Images(x, y)) => (&model.output, model.features(x, layers), y),
            (Self::Language(model), Batch::Windows(x, y)) => {
                (&model.output, encode(model, x, layers).flatten(0, 1), y)
            }
            _ => unreachable!("a model and its data are of one workload"),
        };
        match layers {
            Layers::Tuned => linear_cross_entropy(output, x, targets),
            Layers::Stock => CrossEntropyLoss::new(None, &x.device()).forward(output.forward(x), targets),
        }
    }
}

impl Classifier {
    fn new(channels: &[usize], widths: &[usize], device: &Device) -> Self {
        let convolution =
            |&pair| Conv2dConfig::new(pair, [3, 3]).with_padding(PaddingConfig2d::Same).init(device);
        Self {
            convolutions: channels.array_windows().map(convolution).collect(),
            hidden: widths
                .array_windows()
                .map(|&[from, to]| LinearConfig::new(from, to).init(device))
                .collect(),
            output: LinearConfig::new(widths[widths.len() - 1], 10).init(device),
        }
    }

    fn features(&self, images: Tensor<4>, layers: Layers) -> Tensor<2> {
        let pool = MaxPool2dConfig::new([2, 2]).init();
        let maps = self.convolutions.iter().fold(images, |x, layer| match layers {
            Layers::Tuned => ops::relu(pool.tuned(layer.tuned(x))),
            Layers::Stock => relu(pool.forward(layer.forward(x))),
        });
        self.hidden.iter().fold(maps.flatten(1, 3), |x, layer| match layers {
            Layers::Tuned => ops::relu(layer.tuned(x)),
            Layers::Stock => relu(layer.forward(x)),
        })
    }
}

fn linear(layer: &Linear, x: Tensor<2>, layers: Layers) -> Tensor<2> {
    if layers == Layers::Tuned { layer.tuned(x) } else { layer.forward(x) }
}

fn encode(model: &LanguageModel, tokens: Tensor<2, Int>, layers: Layers) -> Tensor<3> {
    let ([windows, context], x) = (tokens.dims(), model.place(model.embed(tokens)));
    if layers == Layers::Tuned {
        return (0..model.layers()).fold(x, |x, layer| model.encode(layer, x));
    }
    let future = generate_autoregressive_mask(windows, context, &x.device());
    model.encoder.forward(TransformerEncoderInput::new(x).mask_attn(future))
}
