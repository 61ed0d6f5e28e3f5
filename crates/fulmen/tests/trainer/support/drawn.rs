//! A task put together at random from the features that have gone wrong in combination.

use burn::module::{Lora, Param};
use burn::nn::{BatchNorm, BatchNormConfig, Linear};
use burn::tensor::FloatDType;
use fulmen::prelude::*;
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::{Batch, Script};

pub(crate) const WIDTH: usize = 3;
/// Each item is this many rows, so that batch norm has a variance in a micro-batch of one.
const ROWS: usize = 4;
pub(crate) const RATE: f64 = 0.25;
pub(crate) const LORA_SCALE: f64 = 1.5;

#[derive(Module, Debug)]
pub(crate) struct Layers {
    norm: BatchNorm,
    input: Linear,
    hidden: Linear,
    head: Linear,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipe {
    /// Batch norm's, if the input goes through it.
    pub(crate) momentum: Option<f64>,
    /// `hidden` has the weight of `input`.
    pub(crate) is_tied: bool,
    /// `input` is.
    pub(crate) is_frozen: bool,
    /// `head` has an adapter.
    pub(crate) has_lora: bool,
    has_tokens: bool,
    skips: bool,
}

impl Recipe {
    pub(crate) fn draw(rng: &mut impl RngExt) -> Self {
        Self {
            momentum: *[None, Some(0.1), Some(0.01)].choose(rng).unwrap(),
            is_tied: rng.random(),
            is_frozen: rng.random_bool(0.3),
            has_lora: rng.random(),
            has_tokens: rng.random(),
            skips: rng.random(),
        }
    }

    /// What the micro-batch's loss weighs, unless it is skipped.
    pub(crate) fn weight(&self, slice: &[usize]) -> Option<usize> {
        let weight = slice.iter().map(|item| if self.has_tokens { 300 * (1 + item % 5) } else { 1 }).sum();
        (!slice.iter().any(|&item| self.is_bad(item))).then_some(weight)
    }

    fn is_bad(&self, item: usize) -> bool {
        self.skips && item == 3
    }

    pub(crate) fn inputs(&self, slice: &[usize], device: &Device) -> Tensor<2> {
        table(slice, device, |item, row, column| {
            if self.is_bad(item) { f32::NAN } else { 0.5 + (item as f32 + 1.6 * row + 2.0 * column).sin() }
        })
    }

    /// Small enough that no gradient overflows f16 at the first loss scale.
    pub(crate) fn loss(output: Tensor<2>, slice: &[usize]) -> Tensor<1> {
        let targets =
            table(slice, &output.device(), |item, row, column| (0.7 * item as f32 + row - column).cos());
        (output.cast(FloatDType::F32) - targets).square().mean() * 0.5
    }

    fn model(&self, device: &Device) -> Layers {
        let linear = |phase: f32| {
            let values: Vec<_> =
                (0..WIDTH * WIDTH).map(|index| 0.6 * (phase + 2.3 * (index * index) as f32).sin()).collect();
            let weight = Param::from_data(TensorData::new(values, [WIDTH, WIDTH]), device);
            Linear { weight, bias: None }
        };
        let input = if self.is_frozen { linear(0.0).no_grad() } else { linear(0.0) };
        let lora = Lora::new(2, 2.0 * LORA_SCALE);
        Layers {
            norm: BatchNormConfig::new(WIDTH).with_momentum(self.momentum.unwrap_or(0.1)).init(device),
            hidden: if self.is_tied { input.clone() } else { linear(1.0) },
            input,
            head: if self.has_lora { linear(2.0).apply_lora(lora) } else { linear(2.0) },
        }
    }

    pub(crate) fn task(self) -> Script<Layers> {
        let train = move |_: &Layers, batch: Batch, step: &mut Step| {
            let loss = Self::loss(step.run_stages()?, &batch);
            let Some(weight) = self.weight(&batch) else { return Ok(Loss::skip()) };
            step.log("train_loss", &loss);
            Ok(Loss::mean_over(loss, weight))
        };
        let validate = move |_: &Layers, batch: Batch, step: &mut Step| {
            let loss = Self::loss(step.run_stages()?, &batch);
            if self.weight(&batch).is_some() {
                step.log("val_loss", loss);
            }
            Ok(())
        };
        let stages = move || {
            let stages = Stages::with_input(move |batch: &Batch, dtype| {
                self.inputs(batch, &Device::flex()).cast(dtype)
            })
            .stage("norm", move |net: &Layers, x| {
                Ok(if self.momentum.is_some() { net.norm.forward(x) } else { x })
            })
            .stage("input", |net, x| Ok(net.input.forward(x).tanh()))
            .stage("hidden", |net, x| Ok(net.hidden.forward(x).tanh()));
            stages.stage("head", |net, x| Ok(net.head.forward(x))).build()
        };
        Script::new(move |device| self.model(device), train)
            .optimized(|| Optimization::sgd(RATE))
            .validated(validate)
            .staged(stages)
    }
}

fn table(slice: &[usize], device: &Device, cell: impl Fn(usize, f32, f32) -> f32) -> Tensor<2> {
    let cells = (0..slice.len() * ROWS * WIDTH).map(|index| {
        cell(slice[index / (ROWS * WIDTH)], (index / WIDTH % ROWS) as f32, (index % WIDTH) as f32)
    });
    Tensor::from_data(TensorData::new(cells.collect(), [slice.len() * ROWS, WIDTH]), device)
}
