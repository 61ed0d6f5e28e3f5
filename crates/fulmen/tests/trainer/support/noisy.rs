//! A task with every source of state that a resume could lose.

use std::path::Path;

use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::store::{ModuleSnapshot, bridge};
use fulmen::metrics::Mean;
use fulmen::optim::Plateau;
use fulmen::prelude::*;
use fulmen::rand::RngExt;

use super::{Batch, Script};

#[derive(Module, Debug)]
pub(crate) struct Net {
    input: Linear,
    norm: BatchNorm,
    dropout: Dropout,
    output: Linear,
}

impl Net {
    pub(crate) fn new(width: usize, dropout: f64, device: &Device) -> Self {
        Self {
            // Batch norm would cancel a bias, and Adam would magnify the rounding noise in its gradient.
            input: LinearConfig::new(2, width).with_bias(false).init(device),
            norm: BatchNormConfig::new(width).init(device),
            dropout: DropoutConfig::new(dropout).init(),
            output: LinearConfig::new(width, 1).init(device),
        }
    }

    pub(crate) fn loss(&self, batch: &Batch, device: &Device) -> Tensor<1> {
        let (x, y) = features(batch, device);
        let x = x.cast(self.input.weight.dtype());
        let hidden = self.dropout.forward(self.norm.forward(self.input.forward(x)).tanh());
        (self.output.forward(hidden).cast(y.dtype()) - y).square().mean()
    }
}

pub(crate) fn features(batch: &Batch, device: &Device) -> (Tensor<2>, Tensor<2>) {
    let column = |of: fn(f32) -> f32| {
        let values: Vec<_> = batch.iter().map(|&item| of(item as f32)).collect();
        Tensor::<1>::from_floats(values.as_slice(), device).unsqueeze_dim::<2>(1)
    };
    (Tensor::cat(vec![column(f32::sin), column(f32::cos)], 1), column(|item| (2.0 * item).sin()))
}

/// Dropout, batch norm, Adam, a warm-up, two schedules, a counter and per-epoch metrics.
pub(crate) fn task() -> Script<Net> {
    task_with(|net, batch, step| Ok(net.loss(batch, step.device())))
}

/// The same in three stages, with a connection that skips the second.
pub(crate) fn staged_task() -> Script<Net> {
    let loss = |_: &Net, batch: &Batch, step: &mut Step| {
        let (_, y) = features(batch, step.device());
        Ok((step.run_stages::<Tensor<2>>()?.cast(y.dtype()) - y).square().mean())
    };
    task_with(loss).staged(|| {
        Stages::with_input(|batch: &Batch, dtype| features(batch, &Device::flex()).0.cast(dtype))
            .stage("input", |net: &Net, x| Ok(net.input.forward(x)))
            .stage("norm", |net, x| Ok((net.dropout.forward(net.norm.forward(x.clone()).tanh()), x)))
            .stage("output", |net, (x, skip)| Ok(net.output.forward(net.dropout.forward(x + skip))))
            .build()
    })
}

fn task_with(loss: fn(&Net, &Batch, &mut Step) -> Result<Tensor<1>>) -> Script<Net> {
    let train = move |net: &Net, batch: Batch, step: &mut Step| {
        let loss = loss(net, &batch, step)? * step.rng().random_range(0.9..1.1);
        step.log("train_loss", &loss);
        step.log("epoch_loss", &loss).per_epoch();
        step.track("slice_loss", Mean::default(), loss.clone());
        step.count("tokens", 3 * batch.len() as u64);
        Ok(loss.into())
    };
    Script::new(|device| Net::new(6, 0.3, device), train)
        .optimized(|| {
            Optimization::adam(0.05)
                .warmup(2)
                .cosine(20)
                .plateau(Plateau::max("val_loss").patience(0).factor(0.7))
        })
        .validated(move |net, batch, step| {
            let loss = loss(net, &batch, step)?;
            step.log("val_loss", loss);
            Ok(())
        })
}

/// 22 shuffled and randomly transformed items, in batches of 6.
pub(crate) fn data() -> Data<Batch> {
    let jittered =
        Source::items((0..22).collect()).transform(|item: usize, rng| Ok(item + rng.random_range(0..3)));
    Data::new()
        .train(jittered.collate(|items, _| items).batch_size(6).shuffle())
        .val(super::numbers(7).batch_size(4))
}

/// Every tensor's values, in visiting order.
pub(crate) fn values(model: &impl Module) -> Vec<f32> {
    let tensors = model.valid().collect(None, None, false);
    tensors
        .into_iter()
        .flat_map(|tensor| bridge::into_data(tensor).unwrap().try_into_vec_as::<f32>().unwrap())
        .collect()
}

pub(crate) fn last_weights(run_dir: &Path) -> Vec<u8> {
    saved_weights(&run_dir.join("checkpoints/last"))
}

/// The bytes of a checkpoint's file of weights, and of its shards.
pub(crate) fn saved_weights(checkpoint: &Path) -> Vec<u8> {
    let shards =
        (0..).map_while(|rank| std::fs::read(checkpoint.join(format!("model-{rank}.safetensors"))).ok());
    std::fs::read(checkpoint.join("model.safetensors")).unwrap().into_iter().chain(shards.flatten()).collect()
}

#[track_caller]
pub(crate) fn assert_close(actual: &[f32], expected: &[f32]) {
    let is_close =
        actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-4);
    assert!(is_close, "{actual:?} is not {expected:?}");
}
