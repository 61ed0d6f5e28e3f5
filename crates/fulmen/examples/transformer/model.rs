//! A causal language model in four parts: embedding, positions, encoder and output.

use burn::module::Param;
use burn::nn::activation::ActivationConfig;
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig};
use burn::nn::{Embedding, EmbeddingConfig, Initializer, Linear, LinearConfig, generate_sinusoids};
use burn::prelude::*;
use fulmen::kernels::{Sequences, Tuned};

#[derive(Module, Debug)]
pub(crate) struct LanguageModel {
    embedding: Embedding,
    positions: Embedding,
    pub(crate) encoder: TransformerEncoder,
    /// It takes `[tokens, width]` features to the logits of each token's successor.
    pub(crate) output: Linear,
    embedding_scale: f64,
}

impl LanguageModel {
    /// Pre-norm layers with heads of width 64, and learned positions.
    pub(crate) fn gpt(
        vocabulary: usize,
        context: usize,
        [layers, width]: [usize; 2],
        device: &Device,
    ) -> Self {
        let encoder =
            TransformerEncoderConfig::new(width, 4 * width, width / 64, layers).with_norm_first(true);
        Self {
            embedding: EmbeddingConfig::new(vocabulary, width).init(device),
            positions: EmbeddingConfig::new(context, width).init(device),
            encoder: encoder.with_dropout(0.0).init(device),
            output: LinearConfig::new(width, vocabulary).init(device),
            embedding_scale: 1.0,
        }
    }

    /// The model of fairscale's 2020 benchmark: one post-norm layer of width 50, with fixed sinusoids.
    pub(crate) fn fairscale(vocabulary: usize, context: usize, device: &Device) -> Self {
        const WIDTH: usize = 50;
        let small = Initializer::Uniform { min: -0.1, max: 0.1 };
        let sinusoids = Param::from_tensor(generate_sinusoids(context, WIDTH, 10_000, device));
        let encoder =
            TransformerEncoderConfig::new(WIDTH, WIDTH, 2, 1).with_activation(ActivationConfig::Relu);
        Self {
            embedding: EmbeddingConfig::new(vocabulary, WIDTH).with_initializer(small.clone()).init(device),
            positions: Embedding { weight: sinusoids }.freeze(),
            encoder: encoder.with_dropout(0.0).init(device),
            output: Linear {
                weight: small.init([WIDTH, vocabulary], device),
                bias: Some(Initializer::Zeros.init([vocabulary], device)),
            },
            embedding_scale: (WIDTH as f64).sqrt(),
        }
    }

    pub(crate) fn layers(&self) -> usize {
        self.encoder.layers.len()
    }

    /// Takes `[windows, context]` tokens.
    pub(crate) fn embed(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        self.embedding.forward(tokens) * self.embedding_scale
    }

    pub(crate) fn place(&self, x: Tensor<3>) -> Tensor<3> {
        x + self.positions.weight.val().unsqueeze()
    }

    pub(crate) fn encode(&self, layer: usize, x: Tensor<3>) -> Tensor<3> {
        self.encoder.layers[layer].tuned(Sequences::new(x).causal())
    }
}
