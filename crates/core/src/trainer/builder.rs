//! Puts a trainer together.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::placement::device_indices;
use super::{Catalog, Trainer};
use crate::engine::check_topology;
use crate::error::{Error, Result, refuse};
use crate::options::{
    Balance, Batches, ClipAlgorithm, Devices, LATER_OPTIONS, Options, Precision, Recompute, Resume,
    ValInterval,
};
use crate::run::{Clock, Components, Config};
use crate::strategy::{Single, check_min_ranks, innermost};
use crate::{Accelerator, Bound, Callback, Logger, Span, Strategy};

/// Collects a trainer's parts. Mistakes are reported by [`build`](Self::build).
#[must_use]
pub struct TrainerBuilder {
    catalog: Box<dyn Catalog>,
    options: Options,
    task_table: Result<toml::Table, toml::ser::Error>,
    accelerator: Option<Arc<dyn Accelerator>>,
    strategy: Option<Arc<dyn Strategy>>,
    callbacks: Vec<Box<dyn Callback>>,
    loggers: Vec<Box<dyn Logger>>,
    clock: Clock,
}

macro_rules! setters {
    ($($option:ident: $value:ty => $convert:expr,)*) => {$(
        #[doc = concat!("Sets [`Options::", stringify!($option), "`].")]
        pub fn $option(mut self, value: $value) -> Self {
            self.options.$option = $convert(value);
            self
        }
    )*};
}

fn some<T>(value: impl Into<T>) -> Option<T> {
    Some(value.into())
}

impl TrainerBuilder {
    /// A builder whose names and defaults come from `catalog`.
    pub fn new(catalog: impl Catalog + 'static) -> Self {
        let start = Instant::now();
        Self {
            catalog: Box::new(catalog),
            options: Options::default(),
            task_table: Ok(toml::Table::new()),
            accelerator: None,
            strategy: None,
            callbacks: Vec::new(),
            loggers: Vec::new(),
            clock: Arc::new(move || start.elapsed()),
        }
    }

    setters! {
        accelerator: &str => str::to_owned,
        devices: impl Into<Devices> => Into::into,
        num_nodes: usize => usize::from,
        strategy: &str => str::to_owned,
        collective_timeout: Duration => some,
        min_ranks: usize => Some,
        pipeline_devices: usize => Some,
        pipeline_balance: impl Into<Balance> => some,
        pipeline_chunks: usize => Some,
        pipeline_recompute: Recompute => Some,
        precision: Precision => Precision::from,
        stochastic_rounding: bool => bool::from,
        activation_checkpointing: bool => bool::from,
        sync_batchnorm: bool => bool::from,
        bucket_cap_mb: f64 => Some,
        gather_model: bool => Some,
        seed: u64 => u64::from,
        max_epochs: impl Into<Bound> => some,
        max_steps: impl Into<Bound> => some,
        max_time: Duration => some,
        stop_after: Span => Some,
        min_epochs: u64 => u64::from,
        min_steps: u64 => u64::from,
        batch_size: usize => Some,
        global_batch_size: usize => Some,
        accumulate_grad_batches: usize => usize::from,
        auto_micro_batches: bool => bool::from,
        gradient_clip_val: f64 => Some,
        gradient_clip_algorithm: ClipAlgorithm => ClipAlgorithm::from,
        limit_train_batches: impl Into<Batches> => some,
        limit_val_batches: impl Into<Batches> => some,
        limit_test_batches: impl Into<Batches> => some,
        limit_predict_batches: impl Into<Batches> => some,
        val_check_interval: impl Into<ValInterval> => some,
        check_val_every_n_epoch: u64 => u64::from,
        validate_at_end: bool => bool::from,
        num_sanity_val_steps: impl Into<Bound> => Into::into,
        fast_dev_run: u64 => u64::from,
        overfit_batches: impl Into<Batches> => some,
        detect_anomaly: bool => bool::from,
        return_predictions: bool => bool::from,
        log_every_n_steps: u64 => u64::from,
        default_root_dir: impl Into<PathBuf> => Into::into,
        run_dir: impl Into<PathBuf> => some,
        resume: impl Into<Resume> => some,
        checkpoint_every_n_steps: u64 => Some,
        checkpoint_frozen_weights: bool => bool::from,
        enable_checkpointing: bool => bool::from,
        enable_logging: bool => bool::from,
        enable_progress_bar: bool => bool::from,
        enable_model_summary: bool => bool::from,
        enable_signal_handling: bool => bool::from,
    }

    /// Replaces all the options at once.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Records the fields of a struct of the program's own, such as its model's size, beside the
    /// options in `config.toml` and in the loggers.
    pub fn hyperparameters(self, values: &impl Serialize) -> Self {
        Self { task_table: toml::Table::try_from(values), ..self }
    }

    /// Adds a callback.
    pub fn callback(mut self, callback: impl Callback) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Adds a logger.
    pub fn logger(mut self, logger: impl Logger) -> Self {
        self.loggers.push(Box::new(logger));
        self
    }

    /// Uses an accelerator that the catalog has no name for.
    pub fn custom_accelerator(self, accelerator: impl Accelerator + 'static) -> Self {
        self.shared_accelerator(Arc::new(accelerator))
    }

    pub(super) fn shared_accelerator(self, accelerator: Arc<dyn Accelerator>) -> Self {
        Self { accelerator: Some(accelerator), ..self }
    }

    /// Uses a strategy that the catalog has no name for.
    pub fn custom_strategy(self, strategy: impl Strategy + 'static) -> Self {
        Self { strategy: Some(Arc::new(strategy)), ..self }
    }

    /// Measures training time by `now`, which counts from any fixed moment, so that tests need not sleep.
    pub fn clock(self, now: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self { clock: Arc::new(now), ..self }
    }

    /// Checks the options against each other and against the hardware.
    pub fn build(self) -> Result<Trainer> {
        let Self { catalog, mut options, task_table, accelerator, strategy, mut callbacks, loggers, clock } =
            self;
        if let Some(custom) = &strategy {
            require_name("strategy", &options.strategy, custom.name(), &["auto"])?;
            // A wrapper has the processes of what it wraps, so that decides how a launcher's counts are read.
            innermost(custom.as_ref()).name().clone_into(&mut options.strategy);
        }
        catalog.adapt(&mut options)?;
        options.check()?;

        let accelerator = accelerator.map_or_else(|| catalog.accelerator(&options.accelerator), Ok)?;
        require_name("accelerator", &options.accelerator, accelerator.name(), &["auto", "gpu"])?;
        let devices =
            device_indices(&options.devices, accelerator.as_ref(), catalog.ranks_with_own_devices())?;
        let strategy = match strategy {
            Some(custom) => custom,
            None if options.strategy == "single" => Arc::new(Single),
            None => catalog.strategy(&options, accelerator.as_ref(), devices.len() * options.num_nodes)?,
        };
        let topology = strategy.topology(devices.len(), &options);
        let topology = topology
            .map_err(|cause| Error::Config(format!("strategy = `{}`: {cause:#}", strategy.name())))?;
        if topology.processes_per_node.saturating_mul(topology.devices_per_process) != devices.len()
            || topology.nodes == 0
        {
            refuse!(
                "strategy = `{}` arranged {} devices as {topology:?}, which does not use each once",
                strategy.name(),
                devices.len()
            );
        }
        check_topology(&topology, &options, strategy.name(), strategy.gradient_sync().is_some())?;
        check_min_ranks(strategy.as_ref(), &topology, &options)?;

        let (option_table, task_table) = tables(&options, task_table)?;
        options.accelerator = accelerator.name().to_owned();
        options.strategy = strategy.name().to_owned();
        let options = options.expanded();
        callbacks.extend(catalog.default_callbacks(&options, &callbacks));
        let mut loggers: Vec<_> =
            catalog.default_loggers(&options, &loggers).into_iter().chain(loggers).collect();
        loggers.retain(|_| options.enable_logging);
        catalog.announce(accelerator.as_ref(), devices.len() * options.num_nodes);
        let options = Arc::new(options);
        let config =
            Config { options, option_table, task_table, accelerator, strategy, topology, devices, clock };
        Ok(Trainer { components: Components { config, callbacks, loggers, latest_fit: None, rank: None } })
    }
}

/// A custom part must not silently win over an option that names another.
fn require_name(option: &str, asked: &str, chosen: &str, wildcards: &[&str]) -> Result<()> {
    if asked != chosen && !wildcards.contains(&asked) {
        refuse!("{option} = `{asked}` contradicts the custom {option} `{chosen}`; drop one of them");
    }
    Ok(())
}

fn tables(
    options: &Options,
    task: Result<toml::Table, toml::ser::Error>,
) -> Result<(toml::Table, toml::Table)> {
    let unwritable = |cause| Error::Config(format!("the configuration cannot be written as TOML: {cause}"));
    // Without these two, replaying a configuration starts a new run and does not collide with the old.
    let portable = Options { run_dir: None, resume: None, ..options.clone() };
    let (mut own, task) = (toml::Table::try_from(portable).map_err(unwritable)?, task.map_err(unwritable)?);
    let defaults = toml::Table::try_from(Options::default()).map_err(unwritable)?;
    own.retain(|name, value| {
        !(task.contains_key(name) && LATER_OPTIONS.contains(&name) && defaults.get(name) == Some(value))
    });
    if let Some(name) = task.keys().find(|&name| own.contains_key(name)) {
        refuse!("the hyperparameter `{name}` has the name of a trainer option; rename it");
    }
    Ok((own, task))
}
