//! Any model, loss, precision, callbacks and topology train as a plain loop over the same micro-batches does.

use std::path::Path;
use std::sync::mpsc::channel;

use fulmen::callbacks::{LambdaCallback, LearningRateMonitor, StagedUnfreezing, WeightAveraging};
use fulmen::options::{Precision, Recompute};
use fulmen::prelude::*;
use fulmen::{Tensors, TrainerBuilder};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::reference::{self, Values};
use super::seeds;
use crate::support::drawn::Recipe;
use crate::support::process::{part, run_part};
use crate::support::*;

pub(super) const ITEMS: usize = 17;
pub(super) const EPOCHS: u64 = 2;

#[derive(Debug)]
pub(super) struct Case {
    pub(super) recipe: Recipe,
    precision: Precision,
    pub(super) strategy: &'static str,
    pub(super) processes: usize,
    /// The devices of a process, or the chunks of a pipeline.
    pub(super) slices: usize,
    pub(super) batch_size: usize,
    pub(super) accumulation: usize,
    pub(super) clip: Option<f64>,
    pub(super) average_decay: Option<f64>,
    /// The part that is frozen in the first epoch.
    pub(super) late_part: Option<&'static str>,
    recomputes: bool,
    /// Each layer has a bucket of its own, where there are buckets.
    has_small_buckets: bool,
    resumes_at: Option<u64>,
}

impl Case {
    fn new(seed: u64) -> Self {
        use Precision::{Mixed16, MixedBf16, True16, True32, TrueBf16};
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let recipe = Recipe::draw(rng);
        let strategy =
            *["single", "dp", "pipeline", "ddp", "ddp2", "sharded", "fsdp", "fsdp"].choose(rng).unwrap();
        let late_parts = [None, Some("norm"), (!recipe.is_frozen).then_some("input")];
        Self {
            recipe,
            precision: *[True32, True32, Mixed16, MixedBf16, True16, TrueBf16].choose(rng).unwrap(),
            strategy,
            processes: if ["ddp", "ddp2", "sharded", "fsdp"].contains(&strategy) {
                rng.random_range(2..=3)
            } else {
                1
            },
            slices: if ["dp", "ddp2", "pipeline"].contains(&strategy) { rng.random_range(2..=3) } else { 1 },
            batch_size: rng.random_range(2..=4),
            accumulation: rng.random_range(1..=3),
            clip: rng.random_bool(0.3).then_some(0.1),
            average_decay: rng.random_bool(0.3).then_some(0.5),
            late_part: *late_parts.choose(rng).unwrap(),
            recomputes: rng.random_bool(0.3),
            has_small_buckets: rng.random(),
            resumes_at: rng.random_bool(0.4).then(|| rng.random_range(1..=3)),
        }
    }

    fn builder(&self, dir: &Path) -> TrainerBuilder {
        let builder = silent().run_dir(dir).resume("auto").strategy(self.strategy).precision(self.precision);
        let builder =
            builder.max_epochs(EPOCHS).batch_size(self.batch_size).accumulate_grad_batches(self.accumulation);
        let recompute = if self.recomputes { Recompute::Always } else { Recompute::Never };
        let mut builder = match self.strategy {
            "pipeline" => builder.devices(2).pipeline_chunks(self.slices).pipeline_recompute(recompute),
            "ddp2" => builder.num_nodes(self.processes).devices(self.slices),
            _ => builder.devices(self.processes * self.slices).activation_checkpointing(self.recomputes),
        };
        if self.has_small_buckets && self.processes > 1 {
            builder = builder.bucket_cap_mb(1e-6);
        }
        builder = self.clip.into_iter().fold(builder, TrainerBuilder::gradient_clip_val);
        builder =
            self.average_decay.map(WeightAveraging::ema).into_iter().fold(builder, TrainerBuilder::callback);
        let unfreezing = self.late_part.map(|part| StagedUnfreezing::new([(1, part)]));
        unfreezing.into_iter().fold(builder, TrainerBuilder::callback).callback(LearningRateMonitor::new())
    }

    /// The weights at the start and those that `fit` returns.
    fn train(&self, dir: &Path) -> Result<(Values, Values)> {
        let (sender, seen) = channel();
        for last_step in self.resumes_at.into_iter().chain([u64::MAX]) {
            let (first, last) = (sender.clone(), sender.clone());
            let watch = LambdaCallback::new()
                .on_fit_start(move |ctx| Ok(first.send(read(&ctx.weights()))?))
                .on_fit_end(move |ctx| Ok(last.send(read(&ctx.weights()))?));
            let mut trainer = self.builder(dir).callback(watch).build()?;
            let mut fit = trainer.start(self.recipe.task(), (numbers(ITEMS), numbers(9)))?;
            while fit.context().unwrap().progress().global_step() < last_step && fit.step()? {}
            fit.finish()?;
        }
        Ok((seen.try_recv()?, seen.try_iter().last().unwrap()))
    }

    fn check(&self, dir: &Path) -> Result<()> {
        let (initial, trained) = self.train(dir)?;
        let expected = reference::train(self, &initial);
        let unit = |dtype| match dtype {
            burn::tensor::FloatDType::F16 => 2_f32.powi(-11),
            burn::tensor::FloatDType::BF16 => 2_f32.powi(-8),
            _ => 2_f32.powi(-20),
        };
        for (path, values) in &expected.values {
            let largest = values.iter().fold(0.0_f32, |largest, value| largest.max(value.abs()));
            // Each change is computed to a few roundings, and each time a weight is stored it is rounded once.
            let bound = 8.0 * unit(self.precision.compute_dtype()) * expected.paths[path].length
                + 2.0 * unit(self.precision.weight_dtype()) * largest * expected.paths[path].changes as f32;
            let is_near = values.iter().zip(&trained[path]).all(|(a, b)| (a - b).abs() <= bound);
            anyhow::ensure!(is_near, "`{path}` is {:?}, and not within {bound} of {values:?}", trained[path]);
        }
        Ok(())
    }
}

fn read(weights: &Tensors) -> Values {
    let read = |(parameter, tensor): (&fulmen::Parameter, &Tensor<1>)| {
        (parameter.path().to_owned(), tensor.clone().try_into_vec_as().unwrap())
    };
    weights.iter().map(read).collect()
}

#[test]
fn any_combination_trains_as_a_plain_loop_does() -> Result<()> {
    if let Some((seed, dir)) = part() {
        return Case::new(seed.parse()?).check(&dir);
    }
    let mut failed = Vec::new();
    for seed in seeds(72) {
        let outcome = run_part(&seed.to_string(), tempfile::tempdir()?.path());
        if !outcome.status.success() {
            println!("case {seed}: {:?}\n{}", Case::new(seed), outcome.stderr);
            failed.push(seed);
        }
    }
    assert!(failed.is_empty(), "the cases {failed:?} failed");
    Ok(())
}
