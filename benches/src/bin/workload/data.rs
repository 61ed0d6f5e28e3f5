//! The workloads' data, read as the Lightning peer reads it.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use fulmen::files::Idx;

use crate::Workload;

pub(crate) const SIDE: usize = 28;
pub(crate) const FEATURES: usize = 32;

pub(crate) enum Dataset {
    Rows(Vec<f32>),
    Images { pixels: Idx, labels: Idx },
    Text { tokens: Vec<i32>, vocabulary: usize, context: usize },
}

/// Inputs and targets.
#[derive(Clone, Debug)]
pub(crate) enum Batch {
    Rows(Tensor<2>, Tensor<2>),
    Images(Tensor<4>, Tensor<1, Int>),
    Windows(Tensor<2, Int>, Tensor<1, Int>),
}

impl Dataset {
    pub(crate) fn read(workload: Workload, path: &Path) -> Result<Self> {
        let text = || fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
        let data = match workload {
            Workload::Overhead => {
                Self::Rows((0..8192 * FEATURES).map(|index| (index as f32).sin()).collect())
            }
            Workload::Mlp | Workload::Cnn => Self::Images {
                pixels: Idx::read(path.join("train-images-idx3-ubyte.gz"))?,
                labels: Idx::read(path.join("train-labels-idx1-ubyte.gz"))?,
            },
            Workload::Gpt => {
                Self::Text { tokens: text()?.bytes().map(i32::from).collect(), vocabulary: 256, context: 128 }
            }
            Workload::Fairscale => {
                let (text, mut ids) = (text()?.to_lowercase(), HashMap::new());
                let id = |word| {
                    let next = ids.len() as i32;
                    *ids.entry(word).or_insert(next)
                };
                let tokens =
                    text.lines().flat_map(|line| line.split_whitespace().chain(["<eos>"])).map(id).collect();
                Self::Text { tokens, vocabulary: ids.len(), context: 35 }
            }
        };
        ensure!(data.len() >= workload.batch_size(), "{} has less than one batch; give more", path.display());
        Ok(data)
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Rows(values) => values.len() / FEATURES,
            Self::Images { pixels, labels } => {
                labels.values().len().min(pixels.values().len() / (SIDE * SIDE))
            }
            Self::Text { tokens, context, .. } => tokens.len().saturating_sub(1) / context,
        }
    }

    /// An index past the end starts again.
    pub(crate) fn collate(&self, items: &[usize], device: &Device) -> Batch {
        let (count, items) = (items.len(), items.iter().map(|item| item % self.len()));
        match self {
            Self::Rows(values) => {
                let x = gather(items.map(|item| &values[item * FEATURES..][..FEATURES]), |value| value);
                Batch::Rows(
                    Tensor::from_data(TensorData::new(x, [count, FEATURES]), device),
                    Tensor::ones([count, 2], device),
                )
            }
            Self::Images { pixels, labels } => {
                let (pixels, labels) = (pixels.values(), labels.values());
                let images = items.clone().map(|item| &pixels[item * SIDE * SIDE..][..SIDE * SIDE]);
                let x = TensorData::new(
                    gather(images, |pixel| f32::from(pixel) * (1.0 / 255.0)),
                    [count, 1, SIDE, SIDE],
                );
                let y: Vec<_> = items.map(|item| i32::from(labels[item])).collect();
                Batch::Images(Tensor::from_data(x, device), Tensor::from_data(&y[..], device))
            }
            Self::Text { tokens, context, .. } => {
                let [x, y] = [0, 1].map(|shift| {
                    gather(items.clone().map(|item| &tokens[item * context + shift..][..*context]), |id| id)
                });
                Batch::Windows(
                    Tensor::from_data(TensorData::new(x, [count, *context]), device),
                    Tensor::from_data(&y[..], device),
                )
            }
        }
    }
}

fn gather<'a, T: Copy + 'a, U>(
    rows: impl ExactSizeIterator<Item = &'a [T]>,
    convert: impl Fn(T) -> U,
) -> Vec<U> {
    let mut rows = rows.peekable();
    let mut values = Vec::with_capacity(rows.len() * rows.peek().map_or(0, |row| row.len()));
    rows.for_each(|row| values.extend(row.iter().map(|&value| convert(value))));
    values
}
