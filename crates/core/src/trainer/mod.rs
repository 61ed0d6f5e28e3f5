//! The trainer: options, hardware, callbacks and loggers, ready to run any number of tasks.

mod builder;
mod catalog;
mod placement;

use std::any::Any;
use std::path::{Path, PathBuf};

pub use builder::TrainerBuilder;
use burn::module::Module;
pub use catalog::Catalog;

use crate::data::{AnyData, Data};
use crate::engine::Origin;
use crate::error::Result;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::predictions::into_typed;
use crate::run::{Components, evaluate_alone, plan_accumulation, resume_header};
use crate::task::Erased;
use crate::{Accelerator, Bound, Callback, Fit, Fitted, Plan, Predict, Stage, Task};

/// Runs tasks. Building one checks its options against the hardware, and opens nothing.
pub struct Trainer {
    components: Components,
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
        Fit::start(&mut self.components, task, &data.into().for_stage(Stage::Fit))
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
        Ok(evaluate_alone(&mut self.components, task, stage, weights.into_origin(), &data.for_stage(stage))?
            .0)
    }

    /// Runs the prediction loaders once. Every rank gets all the rows, in the data's order.
    pub fn predict<T: Predict>(
        &mut self,
        task: T,
        weights: impl Into<Weights<T::Model>>,
        data: impl Into<Data<T::Batch>>,
    ) -> Result<Vec<T::Output>> {
        let (task, data) = (Box::new(Erased::predicting(task)), data.into().for_stage(Stage::Predict));
        let (_, rows) =
            evaluate_alone(&mut self.components, task, Stage::Predict, weights.into().into_origin(), &data)?;
        Ok(into_typed(rows))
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
        let Components { config, callbacks, .. } = &mut self.components;
        let accumulation = plan_accumulation(&config.options, None, callbacks)?;
        let plan = config.plan(accumulation, &data)?;
        Ok(match resume_header(&config.options)? {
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
        self.components.callbacks.iter().find_map(|callback| (callback.as_ref() as &dyn Any).downcast_ref())
    }

    /// This process's rank in the trainer's latest run, whether or not that has failed. There is none until a run has
    /// joined its job.
    #[doc(alias("global_rank", "is_global_zero"))]
    pub fn rank(&self) -> Option<usize> {
        self.components.rank
    }

    /// The options in force, with the accelerator and the strategy as they were resolved.
    pub fn options(&self) -> &Options {
        &self.components.config.options
    }

    /// The resolved configuration, as a run folder's `config.toml` holds it.
    pub fn config_toml(&self) -> String {
        self.components.config.table().to_string()
    }

    /// A builder for an experiment that leaves no trace: the same accelerator, seed, clipping and global
    /// batch, on one device, with no limit, validation, callback, logger or file.
    pub fn trial(&self) -> TrainerBuilder {
        let (config, own) = (&self.components.config, self.options());
        let batches = if own.global_batch_size.is_some() { 1 } else { config.topology.batches() };
        let options = Options {
            devices: vec![config.devices[0]].into(),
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
        TrainerBuilder::new(catalog::Bare).options(options).shared_accelerator(config.accelerator.clone())
    }
}
