//! A run is stopped, one thing is changed, and the resumed run obeys the change or refuses it by name.
//!
//! The task's arithmetic is simple enough for `Simulation` to say what obeying means.

use std::path::Path;

use burn::module::Param;
use fulmen::callbacks::{EarlyStopping, LambdaCallback, StagedUnfreezing, WeightAveraging};
use fulmen::optim::{Moment, Plateau};
use fulmen::prelude::*;
use fulmen::{Error, TrainerBuilder};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::seeds;
use crate::checkpoints::files;
use crate::support::process::{part, run_part};
use crate::support::*;

const CLIP: f64 = 0.75;
const FIXED_RATE: f64 = 0.125;

#[derive(Clone, Debug, PartialEq)]
struct Program {
    lr: f64,
    momentum: f64,
    has_cosine: bool,
    /// A schedule in front of the others, which halves the rate.
    halves: bool,
    plateau_factor: Option<f64>,
    batch_size: usize,
    accumulation: usize,
    devices: usize,
    /// With some, the run is under `fsdp`, and a change of `devices` changes its blocks.
    ranks: Option<usize>,
    clips: bool,
    epochs: u64,
    patience: Option<u64>,
    /// The model freezes `b`.
    freezes: bool,
    /// A callback freezes `c` until this epoch.
    unfreezes_at: Option<u64>,
    /// A hook fixes the rate after step 2.
    fixes_rate: bool,
    average_decay: Option<f64>,
    items: usize,
    seed: u64,
    is_adam: bool,
}

/// How the trainer must answer a change, besides obeying it.
enum Answer {
    None,
    Warns(&'static str),
    Refuses(&'static str),
}

/// Takes one setting from another program.
type Change = (fn(&mut Program, &Program), Answer);

const CHANGES: &[Change] = &[
    (|own, other| own.lr = other.lr, Answer::Warns("the optimizer")),
    (|own, other| own.momentum = other.momentum, Answer::Warns("the optimizer")),
    (|own, other| own.has_cosine = other.has_cosine, Answer::Warns("the optimizer")),
    (|own, other| own.halves = other.halves, Answer::Warns("the optimizer")),
    (|own, other| own.plateau_factor = other.plateau_factor, Answer::None),
    (|own, other| own.batch_size = other.batch_size, Answer::Warns("the global batch")),
    (|own, other| own.accumulation = other.accumulation, Answer::Warns("the global batch")),
    (|own, other| own.devices = other.devices, Answer::None),
    (|own, other| own.clips = other.clips, Answer::Warns("gradient_clip_val")),
    (|own, other| own.epochs = other.epochs, Answer::None),
    (|own, other| own.patience = other.patience, Answer::None),
    (|own, other| own.freezes = other.freezes, Answer::Warns("what the model freezes")),
    (|own, other| own.unfreezes_at = other.unfreezes_at, Answer::None),
    (|own, other| own.fixes_rate = other.fixes_rate, Answer::None),
    (|own, other| own.average_decay = other.average_decay, Answer::None),
    (|own, _| own.items += 1, Answer::Refuses("items")),
    (|own, _| own.seed += 1, Answer::Refuses("seed")),
    (|own, _| own.is_adam = true, Answer::Refuses("Adam")),
];

#[derive(Module, Debug)]
struct Triple {
    a: Param<Tensor<1>>,
    b: Param<Tensor<1>>,
    c: Param<Tensor<1>>,
}

/// The gradients of the three weights.
fn slopes(items: impl ExactSizeIterator<Item = usize>) -> [f64; 3] {
    let count = items.len() as f64;
    [items.sum::<usize>() as f64 / count / 4.0, 1.0, 0.5]
}

impl Program {
    fn draw(rng: &mut ChaCha8Rng, ranks: Option<usize>) -> Self {
        Self {
            ranks,
            lr: *[0.5, 1.0].choose(rng).unwrap(),
            momentum: *[0.25, 0.5].choose(rng).unwrap(),
            has_cosine: rng.random(),
            halves: rng.random(),
            plateau_factor: *[None, Some(0.5), Some(0.25)].choose(rng).unwrap(),
            batch_size: rng.random_range(1..=4),
            accumulation: rng.random_range(1..=2),
            devices: rng.random_range(1..=2),
            clips: rng.random(),
            epochs: rng.random_range(3..=6),
            patience: *[None, Some(1), Some(2), Some(4)].choose(rng).unwrap(),
            freezes: rng.random(),
            unfreezes_at: *[None, Some(1), Some(3)].choose(rng).unwrap(),
            fixes_rate: rng.random_bool(0.3),
            average_decay: *[None, Some(0.5), Some(0.75)].choose(rng).unwrap(),
            items: 7,
            seed: 0,
            is_adam: false,
        }
    }

    fn optimization(&self, plan: &Plan) -> Optimization {
        let mut all = if self.is_adam {
            Optimization::adam(self.lr)
        } else {
            Optimization::sgd(self.lr).momentum(self.momentum)
        };
        if self.halves {
            all = all.schedule(|_: &Moment| 0.5);
        }
        if self.has_cosine {
            all = all.cosine(plan.estimated_stepping_batches().unwrap());
        }
        let plateau = self
            .plateau_factor
            .map(|factor| Plateau::min("val_loss").patience(0).threshold(0.0).factor(factor));
        plateau.into_iter().fold(all, Optimization::plateau)
    }

    fn builder(&self, dir: &Path) -> TrainerBuilder {
        let builder = silent().run_dir(dir).resume("auto").seed(self.seed).max_epochs(self.epochs);
        let builder = builder.accumulate_grad_batches(self.accumulation);
        let mut builder = match self.ranks {
            None => builder.strategy("dp").devices(self.devices).batch_size(self.batch_size),
            Some(ranks) => {
                let builder =
                    builder.strategy("fsdp").devices(ranks).bucket_cap_mb([1e-6, 1.0][self.devices - 1]);
                builder.global_batch_size(self.batch_size * self.accumulation)
            }
        };
        if self.clips {
            builder = builder.gradient_clip_val(CLIP);
        }
        if self.fixes_rate {
            builder =
                builder.callback(LambdaCallback::new().on_step_end(
                    |ctx, _| match ctx.progress().global_step() {
                        2 => Ok(ctx.set_learning_rate(Some(FIXED_RATE))?),
                        _ => Ok(()),
                    },
                ));
        }
        let stopping = self.patience.map(|checks| EarlyStopping::default().patience(checks));
        let unfreezing = self.unfreezes_at.map(|epoch| StagedUnfreezing::new([(epoch, "c")]));
        builder = stopping.into_iter().fold(builder, TrainerBuilder::callback);
        builder = unfreezing.into_iter().fold(builder, TrainerBuilder::callback);
        self.average_decay.map(WeightAveraging::ema).into_iter().fold(builder, TrainerBuilder::callback)
    }

    /// The rank, the last step, and the weights that `fit` returns.
    fn train(&self, dir: &Path, scores: [f64; 6], last_step: u64) -> Result<(usize, u64, [f64; 3]), Error> {
        let (own, freezes) = (self.clone(), self.freezes);
        let model = move |device: &Device| {
            let weight = || Param::from_data([0.0], device);
            Triple { a: weight(), b: weight().set_require_grad(!freezes), c: weight() }
        };
        let task = Script::new(model, |model, batch, _| {
            let [a, b, c] = slopes(batch.into_iter());
            Ok((model.a.val() * a + model.b.val() * b + model.c.val() * c).into())
        });
        let task = task.planned(move |plan| own.optimization(plan)).validated(move |_, _, step| {
            step.log("val_loss", scores[step.progress().epoch() as usize]);
            Ok(())
        });
        let mut trainer = self.builder(dir).build()?;
        let mut fit = trainer.start(task, (numbers(self.items), numbers(1)))?;
        while fit.context().unwrap().progress().global_step() < last_step && fit.step()? {}
        let fitted = fit.finish()?;
        let Triple { a, b, c } = fitted.model;
        Ok((fitted.rank, fitted.progress.global_step(), [a, b, c].map(|weight| weight.val().into_scalar())))
    }
}

#[derive(Default)]
struct Simulation {
    weights: [f64; 3],
    velocities: [f64; 3],
    average: Option<[f64; 3]>,
    step: u64,
    epoch: u64,
    position: usize,
    is_rate_fixed: bool,
    /// The best score and the factor.
    plateau: Option<(f64, f64)>,
    /// The best score, and the checks since.
    stalling: Option<(f64, u64)>,
}

impl Simulation {
    fn train(&mut self, program: &Program, scores: [f64; 6], last_step: u64) -> (u64, [f64; 3]) {
        // What belongs to a part that the program no longer has is forgotten.
        self.is_rate_fixed &= program.fixes_rate;
        self.plateau = program.plateau_factor.and(self.plateau);
        self.stalling = program.patience.and(self.stalling);
        self.average = program.average_decay.and(self.average);
        let batch = program.batch_size * program.accumulation;
        let steps_in = |epoch| {
            (program.items - if epoch == self.epoch { self.position } else { 0 }).div_ceil(batch) as u64
        };
        let total = self.step + (self.epoch..program.epochs).map(steps_in).sum::<u64>();
        let has_stalled =
            |run: &Self| program.patience.zip(run.stalling).is_some_and(|(most, (_, checks))| checks >= most);
        while self.step < last_step.min(total) && !has_stalled(self) {
            self.update(program, batch, total);
            if self.position == program.items {
                self.judge(program, scores[self.epoch as usize]);
                (self.epoch, self.position) = (self.epoch + 1, 0);
            }
            self.is_rate_fixed |= program.fixes_rate && self.step == 2;
        }
        (self.step, self.average.unwrap_or(self.weights))
    }

    fn rate(&self, program: &Program, total: u64) -> f64 {
        let cosine = (1.0 + (std::f64::consts::PI * self.step as f64 / total as f64).cos()) / 2.0;
        let factors = [
            program.halves.then_some(0.5),
            program.has_cosine.then_some(cosine),
            self.plateau.map(|it| it.1),
        ];
        if self.is_rate_fixed {
            FIXED_RATE
        } else {
            program.lr * factors.into_iter().flatten().product::<f64>()
        }
    }

    fn update(&mut self, program: &Program, batch: usize, total: u64) {
        let end = (self.position + batch).min(program.items);
        let trains = [true, !program.freezes, program.unfreezes_at.is_none_or(|epoch| epoch <= self.epoch)];
        let gradients: Vec<_> =
            slopes(self.position..end).into_iter().enumerate().filter(|(index, _)| trains[*index]).collect();
        let norm = gradients.iter().map(|(_, gradient)| gradient * gradient).sum::<f64>().sqrt();
        let scale = if program.clips { (CLIP / (norm + 1e-6)).min(1.0) } else { 1.0 };
        for (index, gradient) in gradients {
            self.velocities[index] = program.momentum * self.velocities[index] + scale * gradient;
            self.weights[index] -= self.rate(program, total) * self.velocities[index];
        }
        let old = self.average.unwrap_or(self.weights);
        let blend = |decay: f64| {
            std::array::from_fn(|index| decay * old[index] + (1.0 - decay) * self.weights[index])
        };
        (self.average, self.step, self.position) = (program.average_decay.map(blend), self.step + 1, end);
    }

    fn judge(&mut self, program: &Program, score: f64) {
        if let Some(factor) = program.plateau_factor.filter(|_| !self.is_rate_fixed) {
            let (best, scale) = self.plateau.unwrap_or((f64::INFINITY, 1.0));
            self.plateau = Some(if score < best { (score, scale) } else { (best, scale * factor) });
        }
        let (best, checks) = self.stalling.unwrap_or((f64::INFINITY, 0));
        self.stalling = program.patience.map(|_| if score < best { (score, 0) } else { (best, checks + 1) });
    }
}

fn check(seed: u64, dir: &Path, ranks: Option<usize>) -> Result<()> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let (first, (change, answer)) = (Program::draw(rng, ranks), CHANGES.choose(rng).unwrap());
    let mut second = first.clone();
    while second == first {
        change(&mut second, &Program::draw(rng, ranks));
    }
    let (scores, cut) = ([(); 6].map(|()| f64::from(rng.random_range(1..=5))), rng.random_range(1..=14));
    let case =
        format!("{first:?}\nstopped by step {cut}, with the scores {scores:?}, and resumed as\n{second:?}");

    let (rank, ..) = first.train(dir, scores, cut)?;
    if rank > 0 {
        // Rank 0 judges the outcome.
        _ = second.train(dir, scores, u64::MAX);
        return Ok(());
    }
    let mut simulation = Simulation::default();
    simulation.train(&first, scores, cut);
    let before = files(dir);
    let (outcome, said) =
        diagnostics(|| second.train(dir, scores, u64::MAX).map(|(_, step, weights)| (step, weights)));
    if let Answer::Refuses(name) = answer {
        let is_named = outcome.as_ref().is_err_and(|error| error.to_string().contains(name));
        anyhow::ensure!(is_named && files(dir) == before, "{case}\ngave {outcome:?}");
        return Ok(());
    }
    if let Answer::Warns(name) = answer {
        anyhow::ensure!(said.contains(&format!("resuming with {name} = ")), "{case}\nsaid only {said:?}");
    }
    let (actual, expected) = (outcome?, simulation.train(&second, scores, u64::MAX));
    let is_near = actual.1.iter().zip(expected.1).all(|(a, b)| (a - b).abs() <= 1e-5 * (1.0 + b.abs()));
    anyhow::ensure!(actual.0 == expected.0 && is_near, "{case}\ngave {actual:?}, not {expected:?}");
    Ok(())
}

#[test]
fn one_change_is_obeyed_or_refused_by_name() {
    let has_failed = |&seed: &u64| {
        check(seed, tempfile::tempdir().unwrap().path(), None)
            .inspect_err(|error| println!("case {seed}: {error}"))
            .is_err()
    };
    let failed: Vec<_> = seeds(200).filter(has_failed).collect();
    assert!(failed.is_empty(), "the cases {failed:?} failed");
}

#[test]
fn so_is_one_under_fsdp() -> Result<()> {
    if let Some((seed, dir)) = part() {
        let seed = seed.parse()?;
        return check(seed, &dir, Some(2 + seed as usize % 2));
    }
    for seed in seeds(40) {
        run_part(&seed.to_string(), tempfile::tempdir()?.path()).assert_success();
    }
    Ok(())
}
