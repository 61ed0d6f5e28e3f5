//! Each job runs as a part of its own, so that one test can compare strategies and sizes.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use burn::nn::{Initializer, Linear, LinearConfig};
use burn::tensor::FloatDType;
use fulmen::TrainerBuilder;
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen::strategies::Parallel;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::LocalSgd;
use crate::support::noisy::{self, assert_close, features, values};
use crate::support::process::{Outcome, leave, part, pick_up, run_part};
use crate::support::*;

const RATE: f32 = 0.5;
const BATCH: usize = 8;

/// Each rank's weights.
type Weights = Vec<Vec<f32>>;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Problem {
    /// A linear regression on so many items.
    Line(usize),
    /// Batch norm, dropout and shuffling.
    Noisy,
    /// Slopes of 0.25 and 0.75 on the two ranks, but rank 1's second overflows f16.
    Overflow,
}

#[derive(Clone, Serialize, Deserialize)]
struct Job {
    problem: Problem,
    strategy: String,
    /// Without one, the strategy is not wrapped.
    period: Option<NonZeroU64>,
    nodes: usize,
    devices: usize,
    is_f16: bool,
    /// Adam, which has state, in place of plain SGD.
    is_adam: bool,
    steps: u64,
    resume: Option<PathBuf>,
}

/// Two ranks of `ddp`, wrapped unless `period` is 0.
fn job(problem: Problem, period: u64, steps: u64) -> Job {
    let (strategy, period) = ("ddp".to_owned(), NonZeroU64::new(period));
    Job {
        problem,
        strategy,
        period,
        nodes: 1,
        devices: 2,
        is_f16: false,
        is_adam: false,
        steps,
        resume: None,
    }
}

impl Job {
    fn start(&self) -> (Outcome, TempDir) {
        let folder = tempfile::tempdir().unwrap();
        (run_part(&serde_json::to_string(self).unwrap(), folder.path()), folder)
    }

    /// The last step's weights, and what the job printed.
    fn finish(&self) -> (Weights, String) {
        let (outcome, folder) = self.start();
        outcome.assert_success();
        (pick_up(folder.path(), "weights"), outcome.stderr)
    }

    fn weights(&self) -> Weights {
        self.finish().0
    }

    /// Runs the first `steps`, and returns the job that does the rest, with the folder that it needs.
    fn stopped_at(&self, steps: u64) -> (Self, TempDir) {
        let (outcome, folder) = Self { steps, ..self.clone() }.start();
        outcome.assert_success();
        (Self { resume: Some(folder.path().join("run/checkpoints/last")), ..self.clone() }, folder)
    }

    fn train(self, folder: &Path) -> Result<()> {
        let builder = silent().run_dir(folder.join("run")).max_steps(self.steps);
        let builder = builder.num_nodes(self.nodes).devices(self.devices);
        let mut builder = match self.period {
            Some(period) => {
                builder.custom_strategy(LocalSgd { inner: Parallel::named(&self.strategy)?, period })
            }
            None => builder.strategy(self.strategy.as_str()),
        };
        if self.is_f16 {
            builder = builder.precision(Precision::Mixed16);
        }
        if let Some(checkpoint) = self.resume {
            builder = builder.resume(checkpoint);
        }
        let is_adam = self.is_adam;
        let at = |rate| move || if is_adam { Optimization::adam(0.05) } else { Optimization::sgd(rate) };
        match self.problem {
            Problem::Line(items) => fit(
                builder.global_batch_size(BATCH),
                line().optimized(at(RATE.into())),
                numbers(items),
                folder,
            ),
            Problem::Noisy => fit(builder, noisy::task().optimized(at(0.1)), noisy::data(), folder),
            Problem::Overflow => {
                let task = script(|pair, _, step| {
                    let overflows = step.rank() == 1 && step.progress().global_step() == 1;
                    let slope = if overflows { 100.0 } else { [0.25, 0.75][step.rank()] };
                    Ok(pair.slope(slope).cast(FloatDType::F32).into())
                });
                fit(builder, task, numbers(2), folder)
            }
        }
    }
}

fn fit<M: Module + 'static>(
    builder: TrainerBuilder,
    task: Script<M>,
    data: impl Into<Data<Batch>>,
    folder: &Path,
) -> Result<()> {
    let folder = folder.to_owned();
    let report = each_step(move |ctx, _| {
        let all = ctx.all_gather(values(ctx.model::<M>().unwrap()))?;
        if ctx.is_global_zero() {
            leave(&folder, "weights", &all);
        }
        Ok(())
    });
    let (fitted, warnings) = diagnostics(|| builder.callback(report).build()?.fit(task, data));
    eprint!("{warnings}");
    Ok(fitted.map(drop)?)
}

/// Runs `test`, or in a part the job that it was started for.
fn with_jobs(test: impl FnOnce()) -> Result<()> {
    match part() {
        Some((job, folder)) => serde_json::from_str::<Job>(&job)?.train(&folder)?,
        None => test(),
    }
    Ok(())
}

fn line() -> Script<Linear> {
    let train = |_: &Linear, batch: Batch, step: &mut Step| {
        let (_, y) = features(&batch, step.device());
        Ok(((step.run_stages::<Tensor<2>>()?.cast(y.dtype()) - y).square().mean() * 0.5).into())
    };
    Script::new(|device| LinearConfig::new(2, 1).with_initializer(Initializer::Zeros).init(device), train)
        .staged(|| {
            Stages::with_input(|batch: &Batch, dtype| features(batch, &Device::flex()).0.cast(dtype))
                .stage("weight", |layer: &Linear, x| Ok(x.matmul(layer.weight.val())))
                .stage("bias", |layer, x| Ok(x + layer.bias.as_ref().unwrap().val().unsqueeze()))
                .build()
        })
}

/// Local SGD on [`line`] with two ranks, without the trainer.
fn by_hand(items: usize, period: usize, steps: usize) -> Weights {
    let items: Vec<_> = (0..items).map(|item| item as f32).collect();
    let (mut ranks, mut seen) = ([[0.0_f32; 3]; 2], [0.0_f32; 2]);
    for (step, batch) in (1..=steps).zip(items.chunks(BATCH).cycle()) {
        let (first, second) = batch.split_at(batch.len().div_ceil(2));
        for (rank, own) in [first, second].into_iter().enumerate() {
            let before = ranks[rank];
            for item in own {
                let x = [item.sin(), item.cos(), 1.0];
                let error = (0..3).map(|i| before[i] * x[i]).sum::<f32>() - (2.0 * item).sin();
                (0..3).for_each(|i| ranks[rank][i] -= RATE * error * x[i] / own.len() as f32);
            }
            seen[rank] += own.len() as f32;
        }
        if step.is_multiple_of(period) {
            let mean = |i: usize| (seen[0] * ranks[0][i] + seen[1] * ranks[1][i]) / (seen[0] + seen[1]);
            (ranks, seen) = ([[0, 1, 2].map(mean); 2], [0.0; 2]);
        }
    }
    ranks.map(Vec::from).into()
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum()
}

#[test]
fn a_period_of_three_equals_a_plain_loop_and_not_ddp() -> Result<()> {
    with_jobs(|| {
        assert_close(&job(Problem::Line(24), 3, 8).weights().concat(), &by_hand(24, 3, 8).concat());
        let [local, ddp] = [3, 0].map(|period| job(Problem::Line(24), period, 6).weights());
        assert_eq!(local[0], local[1]);
        assert!(distance(&local[0], &ddp[0]) > 1e-3, "{local:?} is {ddp:?}");
    })
}

#[test]
fn a_period_of_one_equals_ddp() -> Result<()> {
    with_jobs(|| {
        // An epoch's last batch is split 2 to 1, or 1 to 0, so a mean without weights would fail.
        for problem in [Problem::Line(19), Problem::Line(17), Problem::Noisy] {
            let [local, ddp] = [1, 0].map(|period| job(problem, period, 7).weights().concat());
            assert_close(&local, &ddp);
        }
    })
}

#[test]
fn a_rank_without_items_keeps_in_step() -> Result<()> {
    with_jobs(|| {
        // Rank 1 has nothing in every second step, one of which averages, or in any step.
        for items in [9, 1] {
            assert_close(&job(Problem::Line(items), 3, 8).weights().concat(), &by_hand(items, 3, 8).concat());
        }
    })
}

#[test]
fn a_run_stopped_between_averagings_resumes_exactly() -> Result<()> {
    with_jobs(|| {
        for (problem, is_f16) in [(Problem::Line(19), false), (Problem::Noisy, false), (Problem::Noisy, true)]
        {
            let whole = Job { is_f16, ..job(problem, 3, 8) };
            let (rest, _folder) = whole.stopped_at(4);
            assert_eq!(rest.weights(), whole.weights());
        }
    })
}

#[test]
fn each_rank_resumes_with_its_own_optimizer_state() -> Result<()> {
    with_jobs(|| {
        // With 17 items rank 1 sits out every third step, so even its count of Adam's steps is its own.
        for (problem, stop) in [(Problem::Line(17), 4), (Problem::Line(17), 3), (Problem::Noisy, 4)] {
            let whole = Job { is_adam: true, ..job(problem, 3, 8) };
            let (rest, _folder) = whole.stopped_at(stop);
            assert_eq!(rest.weights(), whole.weights());
        }
    })
}

#[test]
fn it_cannot_replace_a_sharded_optimizer() -> Result<()> {
    let strategy = LocalSgd { inner: Parallel::named("sharded")?, period: NonZeroU64::MIN };
    assert_fails(quiet().devices(2).custom_strategy(strategy).build(), &["would replace its sharding"]);
    Ok(())
}

#[test]
fn another_job_cannot_drop_a_ranks_weights_in_silence() -> Result<()> {
    with_jobs(|| {
        let (rest, _folder) = job(Problem::Line(24), 3, 6).stopped_at(4);
        for devices in [1, 3] {
            let (Outcome { status, stderr }, _) = Job { devices, ..rest.clone() }.start();
            let message = format!("with a world size of 2, and this run has {devices}");
            assert!(!status.success() && stderr.contains(&message), "{stderr}");
        }
        let (_, stderr) = Job { period: None, ..rest }.finish();
        assert!(stderr.contains("gradient sync `local_sgd`, which this run does not have"), "{stderr}");
        assert!(stderr.contains("goes on from rank 0's, and drops the others"), "{stderr}");
    })
}

#[test]
fn any_job_resumes_just_after_an_averaging() -> Result<()> {
    with_jobs(|| {
        let (rest, _folder) = job(Problem::Line(24), 3, 4).stopped_at(3);
        // One step from equal weights, on equal parts of a batch, averages to the same on any number of ranks.
        let [first, second] = <[_; 2]>::try_from(by_hand(24, 3, 4)).unwrap();
        let expected: Vec<_> = first.iter().zip(second).map(|(a, b)| (a + b) / 2.0).collect();
        for other in [Job { devices: 1, ..rest.clone() }, Job { period: None, ..rest }] {
            assert_close(&other.weights()[0], &expected);
        }
    })
}

#[test]
fn f16_follows_the_plain_loop_and_an_overflow_is_not_counted() -> Result<()> {
    with_jobs(|| {
        let weights = Job { is_f16: true, ..job(Problem::Line(24), 3, 8) }.weights();
        assert!(distance(&weights.concat(), &by_hand(24, 3, 8).concat()) < 5e-3, "{weights:?}");
        // Both ranks drop the second step, so the fourth averages.
        assert_eq!(Job { is_f16: true, ..job(Problem::Overflow, 3, 4) }.weights(), [[-1.5, 0.0]; 2]);
    })
}

#[test]
fn it_wraps_ddp2_and_pipeline() -> Result<()> {
    with_jobs(|| {
        for strategy in ["ddp2", "pipeline"] {
            let whole = Job { strategy: strategy.to_owned(), nodes: 2, ..job(Problem::Line(17), 3, 8) };
            let weights = whole.weights();
            assert_close(&weights.concat(), &by_hand(17, 3, 8).concat());
            let (rest, _folder) = whole.stopped_at(4);
            assert_eq!(rest.weights(), weights, "{strategy}");
        }
    })
}

#[test]
fn manual_updates_are_refused_since_the_ranks_could_decide_differently() -> Result<()> {
    let strategy = LocalSgd { inner: Parallel::named("ddp")?, period: NonZeroU64::new(3).unwrap() };
    let task = steady().manual(|updates| Ok(updates.step("").map(drop)?));
    let outcome = quiet().custom_strategy(strategy).devices(2).build()?.fit(task, numbers(4));
    assert_fails(outcome, &["`optimize` needs the same weights on all ranks"]);
    Ok(())
}
