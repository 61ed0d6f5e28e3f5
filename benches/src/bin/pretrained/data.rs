//! The pretrained workloads' data, read as the Lightning peer reads it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use burn::prelude::*;
use fulmen::files::Idx;
use fulmen::models::Pretrained;

const CHARACTERS: usize = 200_000;
const IMAGES: usize = 512;
const SOURCE_SIDE: usize = 28;

pub(crate) enum Dataset {
    /// The targets are the next tokens.
    Text {
        tokens: Vec<i32>,
        context: usize,
    },
    /// The label says which half of the text a window comes from.
    LabelledText {
        tokens: Vec<i32>,
        context: usize,
    },
    Images {
        images: Vec<Vec<f32>>,
        labels: Vec<i32>,
        side: usize,
    },
}

#[derive(Clone, Debug)]
pub(crate) enum Batch {
    Text(Tensor<2, Int>, Tensor<2, Int>),
    LabelledText(Tensor<2, Int>, Tensor<1, Int>),
    Images(Tensor<4>, Tensor<1, Int>),
}

pub(crate) fn tokens(path: &Path, model: &Pretrained) -> Result<Vec<i32>> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let tokens = model.tokenizer()?.encode(&String::from_iter(text.chars().take(CHARACTERS)))?;
    Ok(tokens.into_iter().map(u32::cast_signed).collect())
}

impl Dataset {
    /// Fashion-MNIST's first test images, enlarged to `side` and repeated in three channels.
    pub(crate) fn images(folder: &Path, side: usize) -> Result<Self> {
        let pixels = Idx::read(folder.join("t10k-images-idx3-ubyte.gz"))?;
        let labels = Idx::read(folder.join("t10k-labels-idx1-ubyte.gz"))?;
        let enlarge = |image: &[u8]| {
            let nearest = |index: usize| index % side * SOURCE_SIDE / side;
            let pixel =
                |place| f32::from(image[nearest(place / side) * SOURCE_SIDE + nearest(place)]) / 255.0;
            (0..3 * side * side).map(pixel).collect()
        };
        let images = pixels.values().chunks_exact(SOURCE_SIDE * SOURCE_SIDE).take(IMAGES).map(enlarge);
        let labels = labels.values().iter().map(|&label| label.into());
        Ok(Self::Images { images: images.collect(), labels: labels.collect(), side })
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Text { tokens, context } | Self::LabelledText { tokens, context } => {
                tokens.len().saturating_sub(1) / context
            }
            Self::Images { images, labels, .. } => images.len().min(labels.len()),
        }
    }

    pub(crate) fn collate(&self, items: &[usize], device: &Device) -> Batch {
        let windows = |tokens: &[i32], context: usize| {
            let rows = Vec::from_iter(items.iter().map(|item| &tokens[item * context..][..context]));
            Tensor::from_data(TensorData::new(rows.concat(), [items.len(), context]), device)
        };
        let labelled = |label: &dyn Fn(usize) -> i32| {
            Tensor::from_data(&Vec::from_iter(items.iter().map(|&item| label(item)))[..], device)
        };
        match self {
            Self::Text { tokens, context } => {
                Batch::Text(windows(tokens, *context), windows(&tokens[1..], *context))
            }
            Self::LabelledText { tokens, context } => Batch::LabelledText(
                windows(tokens, *context),
                labelled(&|item| (2 * item >= self.len()).into()),
            ),
            Self::Images { images, labels, side } => {
                let pixels = Vec::from_iter(items.iter().map(|&item| &images[item][..])).concat();
                let pixels = TensorData::new(pixels, [items.len(), 3, *side, *side]);
                Batch::Images(Tensor::from_data(pixels, device), labelled(&|item| labels[item]))
            }
        }
    }
}
