//! Small tasks whose arithmetic can be done by hand, and ways to run them.

use std::fmt::Debug;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use burn::module::{Module, Param};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::tensor::{Device, Tensor};
use fulmen_core::data::{Data, DataLoader, Source};
use fulmen_core::logger::{RunInfo, Stamp};
use fulmen_core::{
    Callback, Error, Fitted, Logger, Loss, Optimization, Plan, Step, Task, Trainer, TrainerBuilder,
};
use fulmen_cpu::Cpu;
use tempfile::tempdir;

pub(crate) type Batch = Vec<usize>;

#[derive(Module, Debug)]
pub(crate) struct Pair {
    pub(crate) backbone: Param<Tensor<1>>,
    pub(crate) head: Param<Tensor<1>>,
}

impl Pair {
    pub(crate) fn at(value: f32, device: &Device) -> Self {
        let weight = || Param::from_tensor(Tensor::from_floats([value], device));
        Self { backbone: weight(), head: weight() }
    }

    pub(crate) fn values(&self) -> [f32; 2] {
        [self.backbone.val().into_scalar(), self.head.val().into_scalar()]
    }
}

/// Both weights start at 0 and rise by the learning rate, 1, at each update. Validation logs `head`,
/// and the epoch's scripted score as `val_loss` and its negative as `val_gain`.
#[derive(Clone)]
pub(crate) struct Climb {
    pub(crate) scores: Vec<f64>,
    pub(crate) optimization: fn() -> Optimization,
    pub(crate) before_step: fn(u64) -> Result<()>,
}

pub(crate) fn climb(scores: &[f64]) -> Climb {
    Climb { scores: scores.to_vec(), optimization: || Optimization::sgd(1.0), before_step: |_| Ok(()) }
}

pub(crate) fn fail_after_three(steps_done: u64) -> Result<()> {
    ensure!(steps_done < 3, "the step broke");
    Ok(())
}

impl Task for Climb {
    type Model = Pair;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Pair> {
        Ok(Pair::at(0.0, device))
    }

    fn configure_optimizers(&self, _: &Pair, _: &Plan) -> Result<Optimization> {
        Ok((self.optimization)())
    }

    fn training_step(&self, pair: &Pair, batch: Batch, step: &mut Step) -> Result<Loss> {
        (self.before_step)(step.progress().global_step())?;
        let loss = -(pair.backbone.val() + pair.head.val());
        step.log("train_loss", &loss);
        step.count("tokens", 10 * batch.len() as u64);
        Ok(loss.into())
    }

    fn validation_step(&self, pair: &Pair, _: Batch, step: &mut Step) -> Result<()> {
        step.log("head", pair.head.val());
        if let Some(&score) = self.scores.get(step.progress().epoch() as usize) {
            step.log("val_loss", score);
            step.log("val_gain", -score);
        }
        Ok(())
    }
}

#[derive(Module, Debug)]
pub(crate) struct Net {
    pub(crate) blocks: Vec<Linear>,
    pub(crate) norm: BatchNorm,
    pub(crate) head: Linear,
}

/// Regression through a batch norm.
pub(crate) struct Regress;

impl Task for Regress {
    type Model = Net;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Net> {
        Ok(Net {
            blocks: vec![LinearConfig::new(1, 40).init(device), LinearConfig::new(40, 30).init(device)],
            norm: BatchNormConfig::new(30).init(device),
            head: LinearConfig::new(30, 1).init(device),
        })
    }

    fn configure_optimizers(&self, _: &Net, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adam(0.01))
    }

    fn training_step(&self, net: &Net, batch: Batch, step: &mut Step) -> Result<Loss> {
        let inputs: Vec<_> = batch.iter().map(|&item| item as f32 / 100.0).collect();
        let x = Tensor::<1>::from_floats(inputs.as_slice(), step.device()).reshape([batch.len(), 1]);
        let hidden = net.blocks.iter().fold(x.clone(), |x, block| block.forward(x).tanh());
        Ok((net.head.forward(net.norm.forward(hidden)) - x.sin()).square().mean().into())
    }
}

pub(crate) fn items(count: usize) -> DataLoader<Batch> {
    Source::from_fn(count, Ok).collate(|items, _| items)
}

/// Two steps an epoch, and one validation batch.
pub(crate) fn data() -> Data<Batch> {
    (items(2), items(1)).into()
}

pub(crate) fn builder(dir: &Path, epochs: u64) -> TrainerBuilder {
    Trainer::on(Cpu).run_dir(dir).max_epochs(epochs).num_sanity_val_steps(0).enable_signal_handling(false)
}

/// A trainer that writes nothing.
pub(crate) fn bare(epochs: u64) -> TrainerBuilder {
    Trainer::on(Cpu).max_epochs(epochs).enable_checkpointing(false).enable_signal_handling(false)
}

/// The sorted checkpoints of a run, less the trainer's own spare.
pub(crate) fn checkpoints(dir: &Path) -> Vec<String> {
    let mut names = files(&dir.join("checkpoints"));
    names.retain(|name| name != "previous");
    names
}

pub(crate) fn files(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
pub(crate) fn assert_config_error<T>(result: Result<T, Error>, part: &str) {
    match result.err() {
        Some(Error::Config(message)) => assert!(message.contains(part), "{message}"),
        other => panic!("expected a configuration error with `{part}`, got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_refused(callback: impl Callback, part: &str) {
    let dir = tempdir().unwrap();
    let mut trainer = builder(dir.path(), 2).callback(callback).build().unwrap();
    assert_config_error(trainer.fit(climb(&[1.0, 1.0]), data()), part);
}

/// Cuts a run after each of its steps and resumes it with a new trainer. Whatever `observe` sees must
/// be the same as after an unbroken run, and that is returned.
pub(crate) fn cut_at_every_step<T: Task<Batch = Batch>, O: PartialEq + Debug>(
    task: impl Fn() -> T,
    data: &Data<Batch>,
    configure: impl Fn(&Path) -> TrainerBuilder,
    observe: impl Fn(&Trainer, &Fitted<T>) -> O,
) -> O {
    let finish = |dir: &Path| {
        let mut trainer = configure(dir).resume("auto").build().unwrap();
        let fitted = trainer.fit(task(), data).unwrap();
        (fitted.progress.global_step(), observe(&trainer, &fitted))
    };
    let unbroken = finish(tempdir().unwrap().path());
    for cut in 1..=unbroken.0 {
        let dir = tempdir().unwrap();
        let mut trainer = configure(dir.path()).build().unwrap();
        let mut fit = trainer.start(task(), data).unwrap();
        (0..cut).for_each(|_| assert!(fit.step().unwrap()));
        fit.finish().unwrap();
        assert_eq!(finish(dir.path()), unbroken, "cut after step {cut}");
    }
    unbroken.1
}

/// A logger that keeps every scalar with its step.
#[derive(Clone, Default)]
pub(crate) struct Tape(Arc<Mutex<Vec<(u64, String, f64)>>>);

impl Tape {
    pub(crate) fn series(&self, name: &str) -> Vec<(u64, f64)> {
        self.0
            .lock()
            .unwrap()
            .iter()
            .filter(|entry| entry.1 == name)
            .map(|entry| (entry.0, entry.2))
            .collect()
    }
}

impl Logger for Tape {
    fn open(&mut self, _: &RunInfo) -> Result<()> {
        Ok(())
    }

    fn rewind(&mut self, step: u64) -> Result<()> {
        self.0.lock().unwrap().retain(|entry| entry.0 <= step);
        Ok(())
    }

    fn log_scalars(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        self.0.lock().unwrap().extend(values.iter().map(|(name, value)| (at.step, name.clone(), *value)));
        Ok(())
    }
}
