//! A model of several blocks, with a tied embedding, on burn's layers or on the tuned kernels.

use burn::nn::{
    BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Embedding, EmbeddingConfig, LayerNorm,
    LayerNormConfig, Linear, LinearConfig,
};
use burn::tensor::FloatDType;
use fulmen::kernels::Tuned;
use fulmen::ops;
use fulmen::prelude::*;

use super::{Batch, Script};

const WORDS: usize = 11;
const WIDTH: usize = 7;
const LENGTH: usize = 3;

#[derive(Module, Debug)]
pub(crate) struct Tower {
    pub(crate) embedding: Embedding,
    pub(crate) blocks: Vec<Block>,
    head: Embedding,
}

#[derive(Module, Debug)]
pub(crate) struct Block {
    norm: LayerNorm,
    pub(crate) up: Linear,
    batch_norm: Option<BatchNorm>,
    dropout: Dropout,
    down: Linear,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Design {
    pub(crate) is_tuned: bool,
    pub(crate) has_batch_norm: bool,
    pub(crate) dropout: f64,
    pub(crate) has_lora: bool,
    /// Which blocks a micro-batch uses depends on its first item.
    pub(crate) is_routed: bool,
}

impl Block {
    pub(crate) fn forward(&self, x: Tensor<2>, is_tuned: bool) -> Tensor<2> {
        if is_tuned {
            let hidden = self.up.tuned(self.norm.tuned(x.clone()));
            let hidden = self.batch_norm.iter().fold(hidden, |hidden, norm| norm.tuned(hidden));
            return x + self.down.tuned(self.dropout.forward(ops::gelu(hidden)));
        }
        let hidden = self.up.forward(self.norm.forward(x.clone()));
        let hidden = self.batch_norm.iter().fold(hidden, |hidden, norm| norm.forward(hidden));
        x + self.down.forward(self.dropout.forward(hidden.tanh()))
    }
}

impl Design {
    pub(crate) fn model(self, device: &Device) -> Tower {
        let block = |_| {
            let block = Block {
                norm: LayerNormConfig::new(WIDTH).init(device),
                up: LinearConfig::new(WIDTH, 2 * WIDTH).with_bias(false).init(device),
                batch_norm: self.has_batch_norm.then(|| BatchNormConfig::new(2 * WIDTH).init(device)),
                dropout: DropoutConfig::new(self.dropout).init(),
                down: LinearConfig::new(2 * WIDTH, WIDTH).init(device),
            };
            if self.has_lora { block.apply_lora(burn::module::Lora::new(2, 4.0)) } else { block }
        };
        let embedding = EmbeddingConfig::new(WORDS, WIDTH).init(device);
        Tower { head: embedding.clone(), embedding, blocks: (0..4).map(block).collect() }
    }

    /// One row for each item.
    pub(crate) fn encode(self, tower: &Tower, batch: &Batch, device: &Device) -> Tensor<2> {
        let words = batch
            .iter()
            .flat_map(|item| (0..LENGTH).map(move |place| ((item * 3 + place * item / 2) % WORDS) as i32));
        let words = Tensor::from_data(TensorData::new(words.collect(), [batch.len(), LENGTH]), device);
        let x = tower.embedding.forward(words).reshape([batch.len() * LENGTH, WIDTH]);
        let used = tower
            .blocks
            .iter()
            .enumerate()
            .filter(|(index, _)| !self.is_routed || (batch[0] >> index) & 1 == 0);
        let x = used.fold(x, |x, (_, block)| {
            ops::recomputable(block, x, move |block, x| block.forward(x, self.is_tuned))
        });
        x.reshape([batch.len(), LENGTH * WIDTH]).narrow(1, WIDTH, WIDTH)
    }

    pub(crate) fn loss(self, tower: &Tower, batch: &Batch, device: &Device) -> Tensor<1> {
        let logits = self
            .encode(tower, batch, device)
            .matmul(tower.head.weight.val().transpose())
            .cast(FloatDType::F32);
        let targets = Vec::from_iter(batch.iter().map(|item| (item % WORDS) as i32));
        burn::nn::loss::CrossEntropyLoss::new(None, device)
            .forward(logits, Tensor::from_data(&targets[..], device))
            * 0.1
    }

    pub(crate) fn task(self) -> Script<Tower> {
        let train = move |tower: &Tower, batch: Batch, step: &mut Step| {
            Ok(self.loss(tower, &batch, step.device()).into())
        };
        Script::new(move |device| self.model(device), train)
            .optimized(|| Optimization::sgd(0.2).momentum(0.5))
            .validated(move |tower, batch, step| {
                step.log("val_loss", self.loss(tower, &batch, step.device()));
                Ok(())
            })
    }
}
