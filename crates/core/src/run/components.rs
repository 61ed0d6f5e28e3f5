//! What a trainer is made of, and lends to each run.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::comm::Mesh;
use crate::data::{AnyData, Batching};
use crate::error::{Result, refuse};
use crate::options::Options;
use crate::plan::Accumulation;
use crate::{Accelerator, Callback, Logger, Place, Plan, Seat, Stage, Strategy, Topology, strategy};

pub(crate) type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

/// After a `fit`: its folder if it had one, where `best` and `last` are looked for.
pub(super) type LatestFit = Option<Option<PathBuf>>;

pub(crate) struct Components {
    pub(crate) config: Config,
    pub(crate) callbacks: Vec<Box<dyn Callback>>,
    pub(crate) loggers: Vec<Box<dyn Logger>>,
    pub(crate) latest_fit: LatestFit,
    /// As this process entered its latest run.
    pub(crate) rank: Option<usize>,
}

/// The options, resolved against the hardware. No run changes it.
pub(crate) struct Config {
    pub(crate) options: Arc<Options>,
    /// The options as they were given, without `run_dir` and `resume`.
    pub(crate) option_table: toml::Table,
    /// The program's own hyperparameters.
    pub(crate) task_table: toml::Table,
    pub(crate) accelerator: Arc<dyn Accelerator>,
    pub(crate) strategy: Arc<dyn Strategy>,
    pub(crate) topology: Topology,
    /// The indices of a node's devices.
    pub(crate) devices: Vec<usize>,
    pub(crate) clock: Clock,
}

impl Config {
    /// The options and the hyperparameters, as `config.toml` holds them.
    pub(crate) fn table(&self) -> toml::Table {
        self.option_table.clone().into_iter().chain(self.task_table.clone()).collect()
    }

    /// What all ranks must agree on.
    pub(super) fn shared_options(&self, stage: Stage) -> BTreeMap<String, String> {
        const MAY_DIFFER: [&str; 4] =
            ["default_root_dir", "devices", "enable_progress_bar", "enable_model_summary"];
        let options = self.table().into_iter().filter(|(name, _)| !MAY_DIFFER.contains(&name.as_str()));
        let facts = options.map(|(name, value)| (format!("the option `{name}`"), value.to_string()));
        facts.chain([("the stage".to_owned(), stage.to_string())]).collect()
    }

    /// Starts or joins the job's processes.
    pub(super) fn connect(&self) -> Result<Mesh> {
        strategy::connect(&self.strategy, self.topology, &self.options)
    }

    /// The devices of the process at `place`.
    pub(super) fn seats(&self, place: Place) -> Vec<Seat> {
        let in_process = self.topology.devices_per_process;
        let among = place.processes_on_host * in_process;
        let own = self.devices.iter().skip(place.local_rank * in_process).take(in_process);
        own.map(|&index| Seat { index, among, in_process }).collect()
    }

    pub(crate) fn plan(&self, accumulation: Accumulation, data: &dyn AnyData) -> Result<Plan> {
        let Some(loader) = data.loaders(Stage::Fit)?.pop() else {
            refuse!("there is no training data; give a loader for it")
        };
        let batching = Batching::new(&loader, &self.options, Stage::Fit, self.topology.batches())?;
        Plan::new(&self.options, self.topology, batching, accumulation)
    }

    /// Checks a stage's loaders against the options, and counts them.
    pub(super) fn check_loaders(&self, data: &dyn AnyData, stage: Stage) -> Result<usize> {
        let loaders = data.loaders(stage)?;
        for loader in &loaders {
            Batching::new(loader, &self.options, stage, self.topology.batches())?;
        }
        Ok(loaders.len())
    }
}
