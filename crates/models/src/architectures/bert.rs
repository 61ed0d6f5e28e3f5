//! BERT and DistilBERT, with a head that classifies a sequence.

use anyhow::Result;
use burn::nn::{Dropout, Embedding, LayerNorm, LayerNormConfig, Linear};
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn::tensor::activation::relu;
use fulmen_core::pipeline::Stages;
use fulmen_kernels::{Tuned, ops};

use super::layers::{Activation, Init, attention_with, drop_out, dropout, positions, split_heads};
use crate::architecture::in_layers;
use crate::{Architecture, ModelConfig, Naming};

/// transformers' `BertForSequenceClassification` and `DistilBertForSequenceClassification`, on single texts.
#[derive(Module, Debug)]
pub struct Bert {
    embeddings: Embeddings,
    layers: Vec<Block>,
    pooler: Linear,
    head_dropout: Dropout,
    classifier: Linear,
    is_distilled: bool,
}

#[derive(Module, Debug)]
struct Embeddings {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    /// DistilBERT has none.
    token_type_embeddings: Option<Embedding>,
    norm: LayerNorm,
    dropout: Dropout,
    #[module(skip)]
    padding_token: Option<i64>,
}

impl Embeddings {
    fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let [_, length] = tokens.dims();
        let mut x = ops::embedding(self.word_embeddings.weight.val(), tokens, self.padding_token);
        if let Some(types) = &self.token_type_embeddings {
            // Every token of a single text has the first type.
            x = x + types.weight.val().narrow(0, 0, 1).unsqueeze();
        }
        drop_out(&self.dropout, self.norm.tuned(x + positions(&self.position_embeddings, length)))
    }
}

#[derive(Module, Debug)]
struct Block {
    query: Linear,
    key: Linear,
    value: Linear,
    attention_dropout: Dropout,
    attention_output: Linear,
    /// DistilBERT has none.
    attention_output_dropout: Option<Dropout>,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    dropout: Dropout,
    output_norm: LayerNorm,
    head_size: usize,
    #[module(skip)]
    activation: Activation,
}

impl Block {
    fn forward(&self, x: Tensor<3>, padding: Tensor<2, Bool>) -> Tensor<3> {
        ops::recomputable(self, x, move |block, x| block.compute(x, padding.clone()))
    }

    fn compute(&self, x: Tensor<3>, padding: Tensor<2, Bool>) -> Tensor<3> {
        let [query, key, value] = [&self.query, &self.key, &self.value]
            .map(|projection| split_heads(projection.tuned(x.clone()), self.head_size));
        let context =
            ops::attention(query, key, value, attention_with(&self.attention_dropout).padding(padding));
        let attended = self.attention_output.tuned(context.flatten::<3>(2, 3));
        let attended = self.attention_output_dropout.iter().fold(attended, |x, dropout| drop_out(dropout, x));
        let x = self.attention_norm.tuned(attended + x);
        let fed = self.down.tuned(self.activation.apply(self.up.tuned(x.clone())));
        self.output_norm.tuned(drop_out(&self.dropout, fed) + x)
    }
}

type Input = (Tensor<2, Int>, Tensor<2, Bool>);

impl Bert {
    /// From `[batch, length]` tokens to `[batch, labels]` logits in f32. `padding` is true where there is no token.
    pub fn forward(&self, tokens: Tensor<2, Int>, padding: Tensor<2, Bool>) -> Tensor<2> {
        let x = self.embeddings.forward(tokens);
        self.classify(self.layers.iter().fold(x, |x, block| block.forward(x, padding.clone())))
    }

    /// `forward` in stages, for `Task::configure_stages`. `input` gives a batch's tokens and padding.
    pub fn stages<B: 'static>(&self, input: fn(&B) -> Input) -> Stages<Self, B> {
        let mut stages = Stages::with_input(move |batch, _| input(batch))
            .stage("embeddings", |model: &Self, (tokens, padding)| {
                Ok((model.embeddings.forward(tokens), padding))
            });
        for index in 0..self.layers.len() {
            stages =
                stages.stage(format!("layers.{index}"), move |model, (x, padding): (_, Tensor<2, Bool>)| {
                    Ok((model.layers[index].forward(x, padding.clone()), padding))
                });
        }
        stages.stage("pooler", |model, (x, _)| Ok(model.classify(x))).owning("classifier").build()
    }

    fn classify(&self, x: Tensor<3>) -> Tensor<2> {
        let first = self.pooler.tuned(x.narrow(1, 0, 1).flatten::<2>(1, 2));
        let pooled = if self.is_distilled { relu(first) } else { first.tanh() };
        self.classifier.tuned(drop_out(&self.head_dropout, pooled)).cast(FloatDType::F32)
    }
}

impl Architecture for Bert {
    const HEAD: &[&str] = &["pooler", "classifier"];

    fn from_config(config: &ModelConfig, device: &Device) -> Result<Self> {
        config.require_type("Bert", &["bert", "distilbert"])?;
        config.require("position_embedding_type", "absolute")?;
        for unsupported in ["add_cross_attention", "is_causal", "is_decoder", "sinusoidal_pos_embds"] {
            config.require(unsupported, false)?;
        }
        let (is_distilled, init) = (config.model_type() == "distilbert", Init::new(config, device)?);
        let key = |bert, distilbert| if is_distilled { distilbert } else { bert };
        let (width, inner) = (
            config.size(key("hidden_size", "hidden_size|dim"), 768)?,
            config.size(key("intermediate_size", "hidden_dim"), 3072)?,
        );
        let epsilon = if is_distilled { 1e-12 } else { config.get("layer_norm_eps", 1e-12)? };
        let norm = LayerNormConfig::new(width).with_epsilon(epsilon);
        let hidden_dropout = || dropout(config, key("hidden_dropout_prob", "dropout"), 0.1);
        let block = |_| {
            Ok(Block {
                query: init.linear(width, width, true),
                key: init.linear(width, width, true),
                value: init.linear(width, width, true),
                attention_dropout: dropout(
                    config,
                    key("attention_probs_dropout_prob", "attention_dropout"),
                    0.1,
                )?,
                attention_output: init.linear(width, width, true),
                attention_output_dropout: (!is_distilled).then(hidden_dropout).transpose()?,
                attention_norm: norm.init(device),
                up: init.linear(width, inner, true),
                down: init.linear(inner, width, true),
                dropout: hidden_dropout()?,
                output_norm: norm.init(device),
                head_size: ModelConfig::head_size(
                    width,
                    config.size(key("num_attention_heads", "num_attention_heads|n_heads"), 12)?,
                )?,
                activation: Activation::from_config(config, key("hidden_act", "activation"), "gelu")?,
            })
        };
        let (types, labels) = (config.size("type_vocab_size", 2)?, config.num_labels()?);
        anyhow::ensure!(labels > 0, "a classifier needs at least one label");
        let embeddings = Embeddings {
            word_embeddings: init.embedding(config.vocab_size()?, width),
            position_embeddings: init.embedding(config.max_positions()?, width),
            token_type_embeddings: (!is_distilled).then(|| init.embedding(types, width)),
            norm: norm.init(device),
            dropout: hidden_dropout()?,
            padding_token: config.get("pad_token_id", None)?,
        };
        let depth = config.layers(
            key("num_hidden_layers", "num_hidden_layers|n_layers"),
            if is_distilled { 6 } else { 12 },
        )?;
        Ok(Self {
            embeddings,
            layers: (0..depth).map(block).collect::<Result<_>>()?,
            pooler: init.linear(width, width, true),
            head_dropout: match is_distilled {
                true => dropout(config, "seq_classif_dropout", 0.2)?,
                false => dropout(config, "classifier_dropout|hidden_dropout_prob", 0.1)?,
            },
            classifier: init.linear(width, labels, true),
            is_distilled,
        })
    }

    fn linear_layers(&self) -> &'static [&'static str] {
        &["query", "key", "value", "attention_output", "up", "down"]
    }

    fn lora_targets(&self) -> &'static [&'static str] {
        &["query", "value"]
    }

    fn naming(config: &ModelConfig) -> Naming {
        const MODULES: [(&str, [&str; 2]); 8] = [
            ("query", ["attention.self.query", "attention.q_lin"]),
            ("key", ["attention.self.key", "attention.k_lin"]),
            ("value", ["attention.self.value", "attention.v_lin"]),
            ("attention_output", ["attention.output.dense", "attention.out_lin"]),
            ("attention_norm", ["attention.output.LayerNorm", "sa_layer_norm"]),
            ("up", ["intermediate.dense", "ffn.lin1"]),
            ("down", ["output.dense", "ffn.lin2"]),
            ("output_norm", ["output.LayerNorm", "output_layer_norm"]),
        ];
        let pick = |[bert, distilbert]: [&'static str; 2]| {
            if config.model_type() == "bert" { bert } else { distilbert }
        };
        let modules = MODULES.map(|(ours, theirs)| (ours, pick(theirs)));
        let mut renames = in_layers("layers", pick(["encoder.layer", "transformer.layer"]), &modules);
        renames.push(("embeddings.norm".to_owned(), "embeddings.LayerNorm".to_owned()));
        renames.push(("pooler".to_owned(), pick(["pooler.dense", "pre_classifier"]).to_owned()));
        Naming {
            class: Some(pick(["BertForSequenceClassification", "DistilBertForSequenceClassification"])),
            task: Some("SEQ_CLS"),
            prefix: pick(["bert", "distilbert"]),
            outside_prefix: &["pre_classifier", "classifier"],
            renames,
            unused: &["cls", "vocab_*", "qa_outputs", "*.position_ids"],
            ..Naming::default()
        }
    }
}
