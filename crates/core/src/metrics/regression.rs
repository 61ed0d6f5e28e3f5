//! Metrics of predicted against actual values.

use anyhow::{Result, ensure};
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::{Mean, Metric};

/// Each prediction's error, and its target.
fn errors((predictions, targets): (Tensor<1>, Tensor<1>)) -> Result<impl Iterator<Item = (f64, f64)>> {
    let (predictions, targets) = (predictions.try_into_vec_as::<f64>()?, targets.try_into_vec_as::<f64>()?);
    ensure!(
        predictions.len() == targets.len(),
        "{} predictions for {} targets",
        predictions.len(),
        targets.len()
    );
    Ok(predictions.into_iter().zip(targets).map(|(prediction, target)| (prediction - target, target)))
}

/// The root of the mean squared error, from `(predictions, targets)`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rmse(Mean);

impl Metric for Rmse {
    type Input = (Tensor<1>, Tensor<1>);

    fn update(&mut self, input: Self::Input) -> Result<()> {
        errors(input)?.for_each(|(error, _)| self.0.add(error.powi(2), 1.0));
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    fn compute(&self) -> f64 {
        self.0.compute().sqrt()
    }
}

/// The mean absolute error, from `(predictions, targets)`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[doc(alias = "MeanAbsoluteError")]
pub struct Mae(Mean);

impl Metric for Mae {
    type Input = (Tensor<1>, Tensor<1>);

    fn update(&mut self, input: Self::Input) -> Result<()> {
        errors(input)?.for_each(|(error, _)| self.0.add(error.abs(), 1.0));
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    fn compute(&self) -> f64 {
        self.0.compute()
    }
}

/// The coefficient of determination, from `(predictions, targets)`. If all targets are equal it is 1 for exact
/// predictions and 0 for others, and for fewer than two items it is NaN.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[doc(alias = "R2Score")]
pub struct R2 {
    items: f64,
    squared_errors: f64,
    mean: f64,
    /// Of the targets from their mean. A sum of plain squares would cancel when that mean is large.
    squared_deviations: f64,
}

impl Metric for R2 {
    type Input = (Tensor<1>, Tensor<1>);

    fn update(&mut self, input: Self::Input) -> Result<()> {
        for (error, target) in errors(input)? {
            self.merge(Self {
                items: 1.0,
                squared_errors: error.powi(2),
                mean: target,
                squared_deviations: 0.0,
            });
        }
        Ok(())
    }

    /// By the pairwise formula of Chan, Golub and LeVeque.
    fn merge(&mut self, other: Self) {
        let share = other.items / (self.items + other.items).max(1.0);
        let shift = other.mean - self.mean;
        self.squared_deviations += other.squared_deviations + shift.powi(2) * self.items * share;
        self.squared_errors += other.squared_errors;
        self.mean += shift * share;
        self.items += other.items;
    }

    fn compute(&self) -> f64 {
        if self.items < 2.0 || self.squared_errors.is_nan() {
            f64::NAN
        } else if self.squared_deviations == 0.0 {
            f64::from(self.squared_errors == 0.0)
        } else {
            1.0 - self.squared_errors / self.squared_deviations
        }
    }
}
