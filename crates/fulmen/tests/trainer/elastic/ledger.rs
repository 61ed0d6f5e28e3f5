//! A task whose result does not depend on how a batch is cut, and whose logs show each item that it has seen.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use burn::nn::{Linear, LinearConfig};
use fulmen::TrainerBuilder;
use fulmen::checkpoint::Checkpoint;
use fulmen::metrics::Metric;
use fulmen::prelude::*;
use serde::{Deserialize, Serialize};

use crate::support::noisy::{assert_close, features};
use crate::support::{Batch, Script, silent};

#[derive(Module, Debug)]
pub(super) struct Net {
    input: Linear,
    output: Linear,
}

/// Adds up a hash of each item, which is exact in f32. It changes if an item is lost or repeated.
#[derive(Default, Serialize, Deserialize)]
struct Ledger(u64);

fn sum_of_hashes(batch: &Batch) -> u64 {
    batch.iter().map(|&item| 1 + (item as u64 + 3).pow(3) % 9973).sum()
}

impl Metric for Ledger {
    type Input = Batch;

    fn update(&mut self, batch: Batch) -> Result<()> {
        self.0 += sum_of_hashes(&batch);
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        self.0 += other.0;
    }

    fn compute(&self) -> f64 {
        self.0 as f64
    }
}

fn loss(batch: &Batch, step: &mut Step, pause: Duration) -> Result<Tensor<1>> {
    thread::sleep(pause);
    let (_, y) = features(batch, step.device());
    Ok((step.run_stages::<Tensor<2>>()?.cast(y.dtype()) - y).square().mean())
}

/// Each call of a step takes `pause`, and first calls `watch`.
pub(super) fn task(pause: Duration, watch: fn(&mut Step)) -> Script<Net> {
    let model = |device: &Device| Net {
        input: LinearConfig::new(2, 6).init(device),
        output: LinearConfig::new(6, 1).init(device),
    };
    let train = move |_: &Net, batch: Batch, step: &mut Step| {
        watch(step);
        let loss = loss(&batch, step, pause)?;
        step.log("train_loss", &loss);
        step.log("epoch_loss", &loss).per_epoch();
        step.count("tokens", batch.iter().sum::<usize>() as u64);
        step.log("step_ledger", sum_of_hashes(&batch) as f64 / batch.len() as f64 / 1e3);
        step.track("epoch_ledger", Ledger::default(), batch);
        Ok(loss.into())
    };
    let validate = move |_: &Net, batch: Batch, step: &mut Step| {
        watch(step);
        let loss = loss(&batch, step, pause)?;
        step.log("val_loss", loss);
        step.track("val_ledger", Ledger::default(), batch);
        Ok(())
    };
    Script::new(model, train)
        .optimized(|| Optimization::sgd(0.05).momentum(0.8).warmup(3))
        .validated(validate)
        .staged(|| {
            Stages::with_input(|batch: &Batch, dtype| features(batch, &Device::flex()).0.cast(dtype))
                .stage("input", |net: &Net, x| Ok(net.input.forward(x).tanh()))
                .stage("output", |net, x| Ok(net.output.forward(x)))
                .build()
        })
}

pub(super) fn builder(run_dir: &Path, steps: u64) -> TrainerBuilder {
    silent()
        .run_dir(run_dir)
        .global_batch_size(12)
        .max_steps(steps)
        .log_every_n_steps(1)
        .checkpoint_every_n_steps(4)
}

/// The ledgers must be equal, and all else close.
#[track_caller]
pub(super) fn assert_same_run(ours: &Path, unbroken: &Path) {
    let [logs, expected] = [ours, unbroken].map(|run| fs::read_to_string(run.join("metrics.csv")).unwrap());
    let names = Vec::from_iter(expected.lines().next().unwrap().split(','));
    assert!(names.contains(&"epoch_ledger") && names.contains(&"val_ledger"), "{names:?}");
    assert_eq!(logs.lines().count(), expected.lines().count(), "{logs}");
    for (row, wanted) in logs.lines().zip(expected.lines()) {
        for ((name, cell), other) in names.iter().zip(row.split(',')).zip(wanted.split(',')) {
            let gap = cell.parse::<f64>().and_then(|cell| Ok((cell - other.parse::<f64>()?).abs()));
            assert!(cell == other || gap.is_ok_and(|gap| gap < 1e-4), "{name} differs:\n{row}\n{wanted}");
        }
    }
    let names = |run: &Path| {
        let mut names =
            Vec::from_iter(run.join("checkpoints").read_dir().unwrap().map(|it| it.unwrap().file_name()));
        names.retain(|name| !name.as_encoded_bytes().starts_with(b".") && name != "previous");
        names.sort();
        names
    };
    assert_eq!(names(ours), names(unbroken));
    let [last, other] = [ours, unbroken].map(|run| Checkpoint::open(run.join("checkpoints/last")).unwrap());
    let counts =
        |it: &Checkpoint| (it.progress().items(), it.progress().counters().map(|(_, n)| n).sum::<u64>());
    assert_eq!(counts(&last), counts(&other));
    assert_close(&weights(last), &weights(other));
}

fn weights(checkpoint: Checkpoint) -> Vec<f32> {
    let tensors = checkpoint.into_weights().unwrap().into_iter();
    tensors
        .flat_map(|it| burn::store::bridge::into_data(it).unwrap().try_into_vec_as::<f32>().unwrap())
        .collect()
}
