//! The area under the ROC curve.

use anyhow::{Result, bail, ensure};
use burn::tensor::{Int, Tensor};
use serde::{Deserialize, Serialize};

use super::Metric;

/// The chance that a positive item scores above a negative one, with ties as a half, from
/// `(scores, labels)` with labels 0 and 1. It is exact, so it keeps every score. It is NaN until both
/// labels have been seen, and after a score of NaN.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Auroc {
    positives: Vec<f32>,
    negatives: Vec<f32>,
}

impl Metric for Auroc {
    type Input = (Tensor<1>, Tensor<1, Int>);

    fn update(&mut self, (scores, labels): Self::Input) -> Result<()> {
        let (scores, labels) = (scores.try_into_vec_as::<f32>()?, labels.try_into_vec_as::<i64>()?);
        ensure!(scores.len() == labels.len(), "{} scores for {} labels", scores.len(), labels.len());
        for (score, label) in scores.into_iter().zip(labels) {
            match label {
                0 => self.negatives.push(score),
                1 => self.positives.push(score),
                _ => bail!("AUROC got the label {label}; give 0 or 1"),
            }
        }
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        self.positives.extend(other.positives);
        self.negatives.extend(other.negatives);
    }

    fn compute(&self) -> f64 {
        if self.positives.iter().chain(&self.negatives).any(|score| score.is_nan()) {
            return f64::NAN;
        }
        let mut negatives = self.negatives.clone();
        negatives.sort_by(f32::total_cmp);
        let half_wins = |&score: &f32| {
            (negatives.partition_point(|&other| other < score)
                + negatives.partition_point(|&other| other <= score)) as f64
        };
        self.positives.iter().map(half_wins).sum::<f64>()
            / (2.0 * self.positives.len() as f64 * negatives.len() as f64)
    }
}
