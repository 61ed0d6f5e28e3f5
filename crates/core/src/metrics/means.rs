//! Metrics that are a function of one mean.

use anyhow::Result;
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::Metric;

/// The mean of all elements seen. It is NaN before the first.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    pub(super) fn add(&mut self, value: f64, weight: f64) {
        // A weightless value may be the NaN of a mean over nothing.
        if weight != 0.0 {
            self.sum += value * weight;
            self.weight += weight;
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.weight == 0.0
    }
}

impl Metric for Mean {
    type Input = Tensor<1>;

    fn update(&mut self, values: Tensor<1>) -> Result<()> {
        values.try_into_vec_as::<f64>()?.into_iter().for_each(|value| self.add(value, 1.0));
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        self.sum += other.sum;
        self.weight += other.weight;
    }

    fn compute(&self) -> f64 {
        self.sum / self.weight
    }
}

/// The exponential of the cross-entropy per token, from `(mean loss in nats, tokens)`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Perplexity(Mean);

impl Metric for Perplexity {
    type Input = (Tensor<1>, usize);

    fn update(&mut self, (loss, tokens): Self::Input) -> Result<()> {
        self.0.add(loss.try_into_scalar()?, tokens as f64);
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    fn compute(&self) -> f64 {
        self.0.compute().exp()
    }
}
