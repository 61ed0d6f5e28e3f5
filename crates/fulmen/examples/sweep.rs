//! Searches for hyperparameters: `cargo run --release -p fulmen --example sweep`.
//!
//! The `optimizer` crate proposes each trial and prunes the poor ones. The study is saved after each trial, and a
//! trial is a run that can resume, so the same command goes on after a kill.

use std::path::{Path, PathBuf};

use anyhow::Context as _;
use burn::nn::{Linear, LinearConfig, loss::CrossEntropyLoss};
use burn::tensor::activation::relu;
use clap::Parser;
use fulmen::metrics::{Accuracy, Classes};
use fulmen::{Error, State, StopReason, files::Csv, files::read_text, prelude::*};
use optimizer::prelude::{CompletedTrial, Study, StudySnapshot, Trial};
use optimizer::prelude::{
    Direction, FloatParam, IntParam, MedianPruner, MemoryStorage, Parameter, TpeSampler,
};
use serde::Serialize;

/// Finds a learning rate and a width for a classifier of handwritten digits.
#[derive(Parser)]
struct Args {
    /// The folder of the study and of its trials' runs
    #[arg(long, default_value = "runs/sweep")]
    dir: PathBuf,
    /// How many trials the study should have
    #[arg(long, default_value_t = 20)]
    trials: usize,
    /// The highest learning rate to try
    #[arg(long, default_value_t = 10.0)]
    max_lr: f64,
    /// Processes that train each trial together, under `ddp`
    #[arg(long, default_value_t = 1)]
    devices: usize,
}

#[derive(Clone, Copy, Debug, Serialize)]
struct Classifier {
    lr: f64,
    width: usize,
}

impl Task for Classifier {
    type Model = (Linear, Linear);
    type Batch = (Tensor<2>, Tensor<1, Int>);

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok((LinearConfig::new(64, self.width).init(device), LinearConfig::new(self.width, 10).init(device)))
    }

    fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::sgd(self.lr).momentum(0.9))
    }

    fn training_step(&self, net: &Self::Model, (x, y): Self::Batch, step: &mut Step) -> Result<Loss> {
        Ok(CrossEntropyLoss::new(None, step.device()).forward(logits(net, x), y).into())
    }

    fn validation_step(&self, net: &Self::Model, (x, y): Self::Batch, step: &mut Step) -> Result<()> {
        step.track("val_acc", Accuracy::default(), Classes::from_logits(logits(net, x), y));
        Ok(())
    }
}

fn logits((hidden, output): &(Linear, Linear), pixels: Tensor<2>) -> Tensor<2> {
    output.forward(relu(hidden.forward(pixels / 16)))
}

fn digits() -> Result<Data<<Classifier as Task>::Batch>> {
    let digits = Csv::from_bytes("the digits", include_bytes!("common/digits.csv.gz"))?.classification()?;
    let rows = Source::items(digits.rows().map(|(pixels, label)| (pixels.to_vec(), label as i32)).collect());
    let [train, val] = rows.split([0.8, 0.2], 0)?.map(|rows| {
        rows.collate(|rows, device| {
            let (pixels, labels): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
            let pixels = TensorData::new(pixels.concat(), [labels.len(), 64]);
            (Tensor::from_data(pixels, device), Tensor::from_data(&labels[..], device))
        })
    });
    Ok(Data::new().train(train.shuffle()).val(val))
}

/// Reports each epoch's error rate to the trial, and stops the run when the pruner says so.
struct Pruning(Trial);

impl Callback for Pruning {
    fn on_train_epoch_end(&mut self, ctx: &mut Context) -> Result<()> {
        self.0.report(ctx.progress().epoch(), 1.0 - ctx.metrics()["val_acc"]);
        if self.0.should_prune() {
            ctx.request_stop("pruned");
        }
        Ok(())
    }

    fn on_save_checkpoint(&mut self, _: &mut Context) -> Result<Option<State>> {
        State::new(1, &self.0.intermediate_values()).map(Some)
    }

    fn on_load_checkpoint(&mut self, _: &mut Context, state: &State) -> Result<()> {
        state.read::<Vec<_>>(1)?.into_iter().for_each(|(epoch, error)| self.0.report(epoch, error));
        Ok(())
    }
}

fn saved_trials(file: &Path) -> Result<Vec<CompletedTrial>> {
    if !file.exists() {
        return Ok(Vec::new());
    }
    let saved = serde_json::from_str::<StudySnapshot<f64>>(&read_text(file)?);
    Ok(saved.with_context(|| format!("{} is no study; give another --dir", file.display()))?.trials)
}

/// A new, seeded sampler for each trial, so that all ranks and all attempts propose the same after the same trials.
fn study_after(trials: Vec<CompletedTrial>) -> Result<Study> {
    let study = Study::builder().minimize().storage(MemoryStorage::with_trials(trials));
    let sampler = TpeSampler::builder().n_startup_trials(6).seed(0).build()?;
    Ok(study.sampler(sampler).pruner(MedianPruner::new(Direction::Minimize).n_min_trials(3)).build())
}

/// Another rank's failure arrives as `Distributed`.
fn is_the_trials_fault(error: &Error) -> bool {
    matches!(
        error,
        Error::Anomaly { .. } | Error::OutOfMemory { .. } | Error::Step { .. } | Error::Distributed(_)
    )
}

fn main() -> Result<()> {
    let Args { dir, trials, max_lr, devices } = Args::parse();
    anyhow::ensure!(
        max_lr > 1e-3 && max_lr.is_finite(),
        "--max-lr {max_lr} is out of range; give above 0.001"
    );
    let (data, file) = (digits()?, dir.join("study.json"));
    let mut done = saved_trials(&file)?;
    let (lr, width) =
        (FloatParam::new(1e-3, max_lr).log_scale().name("lr"), IntParam::new(8, 128).name("width"));

    for number in done.len()..trials {
        let study = study_after(done)?;
        let mut trial = study.ask();
        let task = Classifier { lr: lr.suggest(&mut trial)?, width: width.suggest(&mut trial)? as usize };
        let run = Trainer::builder().run_dir(dir.join(format!("trial_{number}"))).resume("auto");
        let run = run.strategy(if devices > 1 { "ddp" } else { "single" }).devices(devices);
        let run = run.global_batch_size(64).max_epochs(8).detect_anomaly(true).hyperparameters(&task);
        let run = run.enable_progress_bar(false).enable_model_summary(false);
        let mut trainer = run.callback(Pruning(trial)).build()?;

        let (error_rate, outcome) = match trainer.fit(task, &data).and_then(|fitted| fitted.uninterrupted()) {
            Ok(fitted) if matches!(fitted.stop_reason, StopReason::Requested(_)) => {
                (1.0 - fitted.metrics["val_acc"], format!("pruned after {} epochs", fitted.progress.epoch()))
            }
            Ok(fitted) => (1.0 - fitted.metrics["val_acc"], "completed".to_owned()),
            // The worst score teaches the sampler to keep away. With no rank, the trial never began.
            Err(error) if is_the_trials_fault(&error) && trainer.rank().is_some() => {
                (1.0, format!("failed: {error}"))
            }
            Err(error) => return Err(error.into()),
        };
        let Pruning(trial) = trainer.callback().expect("the trainer has the callback");
        study.complete_trial(trial.clone(), error_rate);
        done = study.trials();
        if trainer.rank() == Some(0) {
            study.save(&file).with_context(|| format!("cannot write {}", file.display()))?;
            let best = study.best_trial()?;
            println!("trial {number}: {task:?}, error rate {error_rate:.3}, {outcome}");
            println!("  best: trial {} with {:.3}", best.id, best.value);
        }
    }
    Ok(())
}
