//! What the language models have in common.

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::FloatDType;
use fulmen_core::pipeline::Stages;
use fulmen_kernels::ops::{self, CrossEntropy, TargetLoss, Weight};

use crate::Architecture;

/// A model that predicts the next token. Pad sequences on the right, where no real token sees the padding.
pub trait CausalLm: Architecture {
    /// From `[batch, length]` tokens to the `[batch, length, width]` input of the output layer.
    fn hidden_states(&self, tokens: Tensor<2, Int>) -> Tensor<3>;

    /// `hidden_states` in stages, for `Task::configure_stages`. The last stage may use the output layer.
    fn stages<B: 'static>(&self, tokens: fn(&B) -> Tensor<2, Int>) -> Stages<Self, B>;

    /// The matrix of the output layer.
    fn output_weight(&self) -> Weight;

    /// The most tokens that it takes at once.
    fn max_positions(&self) -> usize;

    /// The `[batch, length, vocabulary]` logits of each next token, in f32.
    fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        ops::linear(self.hidden_states(tokens), self.output_weight(), None).cast(FloatDType::F32)
    }

    /// The cross-entropy against `[batch, length]` targets, of which those that are -100 do not count.
    fn loss(&self, hidden_states: Tensor<3>, targets: Tensor<2, Int>) -> TargetLoss {
        let (rows, targets) = (hidden_states.flatten(0, 1), targets.flatten(0, 1));
        ops::linear_cross_entropy(rows, self.output_weight(), None, targets, CrossEntropy::default())
    }

    /// The `count` likeliest tokens after `prompt`, one at a time, ending before any of `stop`.
    ///
    /// It is for short samples: with no KV cache, each token costs a pass over all the earlier ones.
    fn generate(&self, prompt: &[u32], count: usize, stop: &[u32], device: &Device) -> Result<Vec<u32>> {
        anyhow::ensure!(!prompt.is_empty(), "the prompt has no tokens; give at least one");
        let mut tokens = prompt.to_vec();
        for _ in 0..count {
            let seen = &tokens[tokens.len().saturating_sub(self.max_positions())..];
            let input = Tensor::from_data(TensorData::new(seen.to_vec(), [1, seen.len()]), device);
            let last = self.hidden_states(input).narrow(1, seen.len() - 1, 1);
            let next = ops::linear(last, self.output_weight(), None).argmax(2).into_scalar();
            if stop.contains(&next) {
                break;
            }
            tokens.push(next);
        }
        Ok(tokens.split_off(prompt.len()))
    }
}
