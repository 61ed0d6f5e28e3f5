//! One random run, and what will be done to it.

use std::fs;
use std::path::Path;

use fulmen::callbacks::{
    EarlyStopping, LearningRateMonitor, ModelCheckpoint, StagedUnfreezing, WeightAveraging,
};
use fulmen::loggers::{JsonLinesLogger, TensorBoardLogger};
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen::{StopReason, TrainerBuilder};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustix::process::Signal;

use crate::support::drawn::Recipe;
use crate::support::file_system::LIMITS;
use crate::support::{each_step, noisy, numbers, silent};

const STEPS: u64 = 30;
const STRATEGIES: [&str; 8] = ["single", "dp", "ddp", "ddp_spawn", "ddp2", "sharded", "fsdp", "pipeline"];
const PRECISIONS: [&str; 5] = ["32-true", "16-true", "bf16-true", "16-mixed", "bf16-mixed"];

type Extra = (&'static str, fn(TrainerBuilder) -> TrainerBuilder);

const EXTRAS: &[Extra] = &[
    ("top k", |builder| builder.callback(ModelCheckpoint::min("val_loss").save_top_k(2))),
    ("early stopping", |builder| builder.callback(EarlyStopping::min("val_loss").patience(4))),
    ("ema", |builder| builder.callback(WeightAveraging::ema(0.8))),
    ("unfreezing", |builder| builder.callback(StagedUnfreezing::new([(2, "input")]))),
    ("small checkpoints", |builder| builder.checkpoint_frozen_weights(false)),
    ("rates", |builder| builder.callback(LearningRateMonitor::new())),
    ("clipping", |builder| builder.gradient_clip_val(0.5)),
    ("small buckets", |builder| builder.bucket_cap_mb(1e-6)),
    ("json lines", |builder| builder.logger(JsonLinesLogger::new())),
    ("tensorboard", |builder| builder.logger(TensorBoardLogger::new())),
];

#[derive(Debug)]
pub(super) struct Case {
    seed: u64,
    /// Without one, the task is the noisy one.
    recipe: Option<Recipe>,
    /// What the file system cannot do.
    pub(super) limits: String,
    strategy: &'static str,
    devices: usize,
    accumulation: usize,
    precision: &'static str,
    save_interval: u64,
    extras: Vec<&'static str>,
    pub(super) mishaps: Vec<Mishap>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Mishap {
    pub(super) kind: Kind,
    /// The steps that an attempt gets to take first. With 0 it is still starting or resuming.
    pub(super) after_steps: u64,
    pub(super) delay_micros: u64,
    /// Any number, which picks a rank.
    pub(super) victim: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    KillRank,
    KillJob,
    Signal(Signal),
    FullDisk,
    /// An attempt for each of five renames in turn, from this one on, which dies just before it.
    KillBeforeRenames(u64),
}

impl Case {
    pub(super) fn new(seed: u64) -> Self {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let only = std::env::var("FULMEN_SOAK_STRATEGY").ok();
        let strategies =
            Vec::from_iter(STRATEGIES.into_iter().filter(|name| only.iter().all(|only| only == name)));
        let strategy = *strategies.choose(rng).expect("FULMEN_SOAK_STRATEGY names a strategy");
        Self {
            seed,
            recipe: rng.random_bool(0.6).then(|| Recipe::draw(rng)),
            limits: LIMITS.into_iter().filter(|_| rng.random_bool(0.35)).collect::<Vec<_>>().join(","),
            strategy,
            devices: if strategy == "single" { 1 } else { rng.random_range(2..=3) },
            accumulation: rng.random_range(1..=3),
            precision: if rng.random() { PRECISIONS[0] } else { PRECISIONS[1..].choose(rng).unwrap() },
            save_interval: rng.random_range(1..=4),
            extras: EXTRAS.iter().filter(|_| rng.random_bool(0.4)).map(|(name, _)| *name).collect(),
            mishaps: (0..rng.random_range(1..=4)).map(|_| Mishap::draw(rng)).collect(),
        }
    }

    /// Trains or resumes in `run_dir`. Each rank leaves its process id and its step in `notes`.
    pub(super) fn train(&self, run_dir: &Path, notes: &Path) -> Result<StopReason> {
        let notes = notes.to_owned();
        let report = each_step(move |ctx, _| {
            let (draft, rank) = (notes.join(format!(".{}", ctx.rank())), notes.join(ctx.rank().to_string()));
            fs::write(&draft, format!("{} {}", std::process::id(), ctx.progress().global_step()))?;
            Ok(fs::rename(draft, rank)?)
        });
        let precision: Precision = serde_json::from_value(self.precision.into())?;
        let builder = silent()
            .seed(self.seed)
            .strategy(self.strategy)
            .devices(self.devices)
            .accumulate_grad_batches(self.accumulation)
            .precision(precision)
            .stochastic_rounding(self.precision.ends_with("16-true"))
            .max_steps(STEPS)
            .log_every_n_steps(1)
            .checkpoint_every_n_steps(self.save_interval)
            .run_dir(run_dir)
            .resume("auto")
            .callback(report);
        let extras = EXTRAS.iter().filter(|(name, _)| self.extras.contains(name));
        let mut trainer = extras.fold(builder, |builder, (_, add)| add(builder)).build()?;
        // Long enough for a signal to cut it short.
        let validation = numbers(54).batch_size(2);
        Ok(match self.recipe {
            Some(recipe) => {
                trainer.fit(recipe.task(), (numbers(22).batch_size(3).shuffle(), validation))?.stop_reason
            }
            None => trainer.fit(noisy::staged_task(), noisy::data())?.stop_reason,
        })
    }
}

impl Mishap {
    fn draw(rng: &mut ChaCha8Rng) -> Self {
        let signal = *[Signal::TERM, Signal::INT, Signal::HUP, Signal::USR1].choose(rng).unwrap();
        let renames = Kind::KillBeforeRenames(rng.random_range(1..=30));
        let kind = *[Kind::KillRank, Kind::KillJob, Kind::Signal(signal), Kind::FullDisk, renames]
            .choose(rng)
            .unwrap();
        let after_steps = rng.random_range(u64::from(!matches!(kind, Kind::KillJob | Kind::FullDisk))..=4);
        let delay_micros = rng.random_range(0..if after_steps == 0 { 60_000 } else { 8000 });
        Self { kind, after_steps, delay_micros, victim: rng.random_range(0..6) }
    }
}
