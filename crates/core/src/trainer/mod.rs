//! The trainer: options, hardware, callbacks and loggers, ready to run any number of tasks.

mod builder;
mod catalog;
mod placement;

use std::any::Any;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use builder::TrainerBuilder;
use burn::module::Module;
pub use catalog::Catalog;

use crate::data::{AnyData, Batching, Data};
use crate::error::{Result, refuse};
use crate::metrics::Metrics;
use crate::options::Options;
use crate::plan::Accumulation;
use crate::run::{Origin, call_hook, evaluate_alone, listeners, resume_header};
use crate::task::Erased;
use crate::{
    Accelerator, Bound, Callback, Fit, Fitted, Logger, Place, Plan, Planner, Predict, Seat, Stage, Strategy,
    Task, Topology,
};

pub(crate) type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

/// Runs tasks. Building one checks its options against the hardware, and opens nothing.
pub struct Trainer {
    pub(crate) options: Arc<Options>,
    /// The options as they were given, less the two that say where a run is and not what it is.
    pub(crate) option_table: toml::Table,
    pub(crate) task_table: toml::Table,
    pub(crate) accelerator: Arc<dyn Accelerator>,
    pub(crate) strategy: Arc<dyn Strategy>,
    pub(crate) topology: Topology,
    /// The indices of a node's devices.
    pub(crate) devices: Vec<usize>,
    pub(crate) callbacks: Vec<Box<dyn Callback>>,
    pub(crate) loggers: Vec<Box<dyn Logger>>,
    pub(crate) clock: Clock,
    /// After a `fit`: its folder if it had one, where `best` and `last` are looked for.
    pub(crate) latest_fit: Option<Option<PathBuf>>,
}

/// The weights to evaluate. `&model`, `"best"`, `"last"` and a checkpoint's path all convert to this.
#[non_exhaustive]
pub enum Weights<M> {
    /// A model in memory.
    Model(M),
    /// A checkpoint's folder. `best` and `last` are those of `run_dir`, of this trainer's latest `fit`, or
    /// else of the newest run.
    Checkpoint(PathBuf),
}

impl<M: Module> From<&M> for Weights<M> {
    fn from(model: &M) -> Self {
        Self::Model(model.clone())
    }
}

impl<M> From<&str> for Weights<M> {
    fn from(name_or_path: &str) -> Self {
        Self::Checkpoint(name_or_path.into())
    }
}

impl<M> From<&Path> for Weights<M> {
    fn from(path: &Path) -> Self {
        Self::Checkpoint(path.into())
    }
}

impl<M> From<PathBuf> for Weights<M> {
    fn from(path: PathBuf) -> Self {
        Self::Checkpoint(path)
    }
}

impl<M: Module + 'static> Weights<M> {
    fn into_origin(self) -> Origin {
        match self {
            Self::Model(model) => Origin::Model(Box::new(model)),
            Self::Checkpoint(path) => Origin::Checkpoint(path),
        }
    }
}

impl Trainer {
    /// A builder for a trainer on `accelerator`, with one device and no default callbacks or loggers.
    pub fn on(accelerator: impl Accelerator + 'static) -> TrainerBuilder {
        TrainerBuilder::new(catalog::Bare).custom_accelerator(accelerator)
    }

    /// Trains until a limit, a hook or a signal stops the run. It never exits the caller's process.
    pub fn fit<T: Task>(&mut self, task: T, data: impl Into<Data<T::Batch>>) -> Result<Fitted<T>> {
        let mut fit = self.start(task, data)?;
        while fit.step()? {}
        fit.finish()
    }

    /// Starts a `fit` that the caller advances with [`Fit::step`] and ends with [`Fit::finish`].
    pub fn start<T: Task>(&mut self, task: T, data: impl Into<Data<T::Batch>>) -> Result<Fit<'_, T>> {
        Fit::start(self, task, &data.into().for_stage(Stage::Fit))
    }

    /// Runs the validation loaders once, and returns what the task logged.
    pub fn validate<T: Task>(
        &mut self,
        task: T,
        weights: impl Into<Weights<T::Model>>,
        data: impl Into<Data<T::Batch>>,
    ) -> Result<Metrics> {
        self.score(Stage::Validate, task, weights.into(), data.into())
    }

    /// Runs the test loaders once, and returns what the task logged.
    pub fn test<T: Task>(
        &mut self,
        task: T,
        weights: impl Into<Weights<T::Model>>,
        data: impl Into<Data<T::Batch>>,
    ) -> Result<Metrics> {
        self.score(Stage::Test, task, weights.into(), data.into())
    }

    fn score<T: Task>(
        &mut self,
        stage: Stage,
        task: T,
        weights: Weights<T::Model>,
        data: Data<T::Batch>,
    ) -> Result<Metrics> {
        let task = Box::new(Erased::new(task));
        Ok(evaluate_alone(self, task, stage, weights.into_origin(), &data.for_stage(stage))?.0)
    }

    /// Runs the prediction loaders once. Every rank gets all the rows, in the data's order.
    pub fn predict<T: Predict>(
        &mut self,
        task: T,
        weights: impl Into<Weights<T::Model>>,
        data: impl Into<Data<T::Batch>>,
    ) -> Result<Vec<T::Output>> {
        let (task, data) = (Box::new(Erased::predicting(task)), data.into().for_stage(Stage::Predict));
        let (_, rows) = evaluate_alone(self, task, Stage::Predict, weights.into().into_origin(), &data)?;
        Ok(rows
            .into_iter()
            .map(|row| *(row as Box<dyn Any>).downcast().expect("rows keep the task's type"))
            .collect())
    }

    /// What a `fit` on `data` would do. A data module's training loader is built now if it has not been,
    /// after a `prepare_data` in this process. In a job of several, use the plan that `configure_optimizers` gets.
    /// With `resume`, it counts the steps that the checkpoint has behind it.
    pub fn plan<B: 'static>(&mut self, data: impl Into<Data<B>>) -> Result<Plan> {
        let data = data.into().for_stage(Stage::Fit);
        if !data.is_built(Stage::Fit) {
            tracing::info!("building the training loader to estimate number of stepping batches");
            data.prepare()?;
        }
        let accumulation = self.consult_planners(None)?;
        let plan = self.plan_with(accumulation, &data)?;
        Ok(match resume_header(self) {
            Some(saved) => plan.resumed(&saved.progress, saved.planned_steps()),
            None => plan,
        })
    }

    /// The [plan's](Plan::estimated_stepping_batches) number of optimizer steps.
    pub fn estimated_stepping_batches<B: 'static>(&mut self, data: impl Into<Data<B>>) -> Result<Bound> {
        self.plan(data)?.estimated_stepping_batches()
    }

    /// The first callback of type `C`, to read what it has kept.
    pub fn callback<C: Callback>(&self) -> Option<&C> {
        self.callbacks.iter().find_map(|callback| (callback.as_ref() as &dyn Any).downcast_ref())
    }

    /// The options in force, with the accelerator and the strategy as they were resolved.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The resolved configuration, as a run folder's `config.toml` holds it.
    pub fn config_toml(&self) -> String {
        self.config().collect::<toml::Table>().to_string()
    }

    /// A builder for an experiment that leaves no trace: the same accelerator, seed, clipping and global
    /// batch, on one device, with no limit, validation, callback, logger or file.
    pub fn trial(&self) -> TrainerBuilder {
        let own = &self.options;
        let batches = if own.global_batch_size.is_some() { 1 } else { self.topology.batches() };
        let options = Options {
            devices: vec![self.devices[0]].into(),
            precision: own.precision,
            stochastic_rounding: own.stochastic_rounding,
            activation_checkpointing: own.activation_checkpointing,
            seed: own.seed,
            max_epochs: Some(Bound::Unbounded),
            batch_size: own
                .batch_size
                .filter(|_| own.global_batch_size.is_none() || own.accumulate_grad_batches == 1),
            global_batch_size: own.global_batch_size,
            accumulate_grad_batches: own.accumulate_grad_batches * batches,
            gradient_clip_val: own.gradient_clip_val,
            gradient_clip_algorithm: own.gradient_clip_algorithm,
            limit_val_batches: Some(0.into()),
            enable_checkpointing: false,
            enable_signal_handling: false,
            ..Options::default()
        };
        TrainerBuilder::new(catalog::Bare).options(options).shared_accelerator(self.accelerator.clone())
    }

    pub(crate) fn config(&self) -> impl Iterator<Item = (String, toml::Value)> {
        self.option_table.clone().into_iter().chain(self.task_table.clone())
    }

    pub(crate) fn hyperparameters(&self) -> BTreeMap<String, serde_json::Value> {
        self.config().map(|(name, value)| (name, serde_json::json!(value))).collect()
    }

    /// The devices of the process at `place`.
    pub(crate) fn seats(&self, place: Place) -> Vec<Seat> {
        let in_process = self.topology.devices_per_process;
        let among = place.processes_on_host * in_process;
        let own = self.devices.iter().skip(place.local_rank * in_process).take(in_process);
        own.map(|&index| Seat { index, among, in_process }).collect()
    }

    pub(crate) fn consult_planners(&mut self, task: Option<&mut dyn Callback>) -> Result<Accumulation> {
        let mut planner = Planner::new(&self.options);
        for callback in listeners(task.map(|task| &mut *task), &mut self.callbacks) {
            call_hook(callback, "on_plan", |callback| callback.on_plan(&mut planner))?;
        }
        Ok(planner.accumulation)
    }

    pub(crate) fn plan_with(&self, accumulation: Accumulation, data: &dyn AnyData) -> Result<Plan> {
        let Some(loader) = data.loaders(Stage::Fit)?.pop() else {
            refuse!("there is no training data; give a loader for it")
        };
        let batching = Batching::new(&loader, &self.options, Stage::Fit, self.topology.batches())?;
        Plan::new(&self.options, self.topology, batching, accumulation)
    }

    /// Checks a stage's loaders against the options, and counts them.
    pub(crate) fn check_loaders(&self, data: &dyn AnyData, stage: Stage) -> Result<usize> {
        let loaders = data.loaders(stage)?;
        for loader in &loaders {
            Batching::new(loader, &self.options, stage, self.topology.batches())?;
        }
        Ok(loaders.len())
    }
}
