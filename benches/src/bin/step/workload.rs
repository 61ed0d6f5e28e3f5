//! The models, and random batches for them.

use burn::nn::loss::CrossEntropyLoss;
use burn::tensor::FloatDType;
use fulmen::kernels::linear_cross_entropy;
use fulmen::ops;
use fulmen::prelude::*;
use fulmen::rand::RngExt;
use fulmen_models::{Architecture, AutoCausalLm, CausalLm, ModelConfig, ResNet};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::language_model::LanguageModel;

const CLASSES: usize = 1000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Model {
    /// The transformer example's four layers over bytes
    Gpt,
    /// Its twelve layers
    GptLarge,
    /// GPT-2's 124 million parameters, without dropout in attention
    Gpt2,
    /// The shape of SmolLM2-135M
    Llama,
    /// ResNet-18
    Resnet,
}

#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) model: Model,
    pub(crate) is_tiny: bool,
    pub(crate) layers: Option<usize>,
    pub(crate) is_replayed: bool,
}

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant, reason = "there is one model")]
pub(crate) enum Network {
    Bytes(LanguageModel),
    Tokens(AutoCausalLm),
    Images(ResNet),
}

impl Network {
    fn text_loss(&self, (x, y): (Tensor<2, Int>, Tensor<2, Int>)) -> Tensor<1> {
        match self {
            Self::Bytes(model) => {
                let encoded =
                    (0..model.layers()).fold(model.place(model.embed(x)), |x, layer| model.encode(layer, x));
                linear_cross_entropy(&model.output, encoded.flatten(0, 1), y.flatten(0, 1))
            }
            Self::Tokens(model) => model.loss(model.hidden_states(x), y).mean,
            Self::Images(_) => unreachable!("its batches are images"),
        }
    }
}

#[derive(Clone)]
pub(crate) enum Batch {
    Text(Tensor<2, Int>, Tensor<2, Int>),
    Images(Tensor<4>, Tensor<1, Int>),
}

/// A language model's sizes. For ResNet, the context is the side of an image.
struct Sizes {
    layers: usize,
    width: usize,
    vocabulary: usize,
    context: usize,
}

impl Workload {
    fn sizes(self) -> Sizes {
        let [layers, width, vocabulary, context] = match self.model {
            Model::Gpt => [4, 256, 256, 128],
            Model::GptLarge => [12, 768, 256, 512],
            Model::Gpt2 => [12, 768, 50257, 512],
            Model::Llama => [30, 576, 49152, 512],
            Model::Resnet => [0, 0, CLASSES, 224],
        };
        let layers = self.layers.unwrap_or(layers);
        if self.is_tiny {
            Sizes { layers, width: 64, vocabulary: 256, context: 16 }
        } else {
            Sizes { layers, width, vocabulary, context }
        }
    }

    /// The tokens of an item, or 1 for an image.
    pub(crate) fn tokens(self) -> usize {
        if self.model == Model::Resnet { 1 } else { self.sizes().context }
    }

    /// The operations of both passes for a token, as PaLM's paper counts them but for the causal mask, which halves
    /// those of attention. Embeddings that are no output layer do not count.
    pub(crate) fn flops_per_token(self, parameters: usize) -> Option<f64> {
        let Sizes { layers, width, vocabulary, context } = self.sizes();
        let looked_up = match self.model {
            Model::Gpt | Model::GptLarge => (vocabulary + context) * width,
            Model::Gpt2 => context * width,
            Model::Llama => 0,
            Model::Resnet => return None,
        };
        Some((6 * (parameters - looked_up) + 6 * layers * width * context) as f64)
    }

    pub(crate) fn loader(self) -> DataLoader<Batch> {
        let (Sizes { vocabulary, context, .. }, is_text) = (self.sizes(), self.model != Model::Resnet);
        let draw = move |_, rng: &mut fulmen::HostRng| {
            Ok(Vec::from_iter(
                (0..if is_text { context + 1 } else { 1 }).map(|_| rng.random_range(0..vocabulary as i32)),
            ))
        };
        let collate = move |rows: Vec<Vec<i32>>, device: &Device| {
            if !is_text {
                let images = Tensor::random([rows.len(), 3, context, context], Default::default(), device);
                return Batch::Images(images, Tensor::from_data(&rows.concat()[..], device));
            }
            let from = |first: usize| {
                let tokens = rows.iter().flat_map(|row| &row[first..first + context]).copied().collect();
                Tensor::from_data(TensorData::new(tokens, [rows.len(), context]), device)
            };
            Batch::Text(from(0), from(1))
        };
        Source::from_fn(1 << 20, Ok).transform(draw).collate(collate).batch_size(if is_text {
            16
        } else {
            128
        })
    }
}

impl Task for Workload {
    type Model = Network;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Network> {
        let Sizes { layers, width, vocabulary, context } = self.sizes();
        let parse = |config: serde_json::Value| ModelConfig::parse(&config.to_string());
        let language = |config| Ok(Network::Tokens(AutoCausalLm::from_config(&parse(config)?, device)?));
        match self.model {
            Model::Gpt | Model::GptLarge => {
                Ok(Network::Bytes(LanguageModel::gpt(vocabulary, context, [layers, width], device)))
            }
            Model::Gpt2 => language(json!({
                "model_type": "gpt2", "vocab_size": vocabulary, "n_embd": width, "n_layer": layers, "n_head": width / 64,
                "n_positions": context, "attn_pdrop": 0.0,
            })),
            Model::Llama => language(json!({
                "model_type": "llama", "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": width / 3 * 8,
                "num_hidden_layers": layers, "num_attention_heads": width / 64, "num_key_value_heads": width.div_ceil(192),
                "tie_word_embeddings": true, "max_position_embeddings": context,
            })),
            Model::Resnet => {
                let labels = serde_json::Map::from_iter(
                    (0..CLASSES).map(|class| (class.to_string(), class.to_string().into())),
                );
                let config = json!({
                    "model_type": "resnet", "layer_type": "basic", "embedding_size": 64, "depths": [2, 2, 2, 2],
                    "hidden_sizes": [64, 128, 256, 512], "id2label": labels,
                });
                Ok(Network::Images(ResNet::from_config(&parse(config)?, device)?))
            }
        }
    }

    fn configure_optimizers(&self, _: &Network, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adamw(1e-4))
    }

    fn training_step(&self, network: &Network, batch: Batch, step: &mut Step) -> Result<Loss> {
        let loss = match (network, batch) {
            (_, Batch::Text(x, y)) if self.is_replayed => ops::jit(network, (x, y), Network::text_loss)?,
            (_, Batch::Text(x, y)) => network.text_loss((x, y)),
            (Network::Images(model), Batch::Images(x, y)) => {
                let logits = model.forward(x.cast(step.dtype())).cast(FloatDType::F32);
                CrossEntropyLoss::new(None, step.device()).forward(logits, y)
            }
            _ => unreachable!("a network and its batches are of one workload"),
        };
        step.log("train_loss", &loss);
        Ok(loss.into())
    }
}
