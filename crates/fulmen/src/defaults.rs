//! The standard catalog: every accelerator and strategy that is compiled in, and the default callbacks.

use std::any::{Any, TypeId};
use std::sync::Arc;

use fulmen_accelerators::{Accelerators, own_strategy};
use fulmen_callbacks::{ModelCheckpoint, ModelSummary, ProgressBar};
use fulmen_collectives::Cluster;
use fulmen_core::options::Options;
use fulmen_core::{Accelerator, Callback, Catalog, Error, Logger, Single, Strategy, Trainer, TrainerBuilder};
use fulmen_loggers::{CsvLogger, CurvesLogger};
use fulmen_strategies::{Parallel, SlurmRequeue, adapt_to_launcher, ranks_with_own_devices, siblings};

/// Gives [`Trainer`] its usual entry point. It is in the prelude.
pub trait TrainerDefaults {
    /// A builder with the [`Standard`] names and defaults.
    fn builder() -> TrainerBuilder {
        TrainerBuilder::new(Standard)
    }
}

impl TrainerDefaults for Trainer {}

/// The catalog behind `Trainer::builder()`.
///
/// It adds a model summary, a progress bar, a `ModelCheckpoint`, SLURM requeueing, the CSV logger and
/// the learning curves, each unless an `enable_*` option is off or you added one of the same type.
#[derive(Clone, Copy, Debug, Default)]
pub struct Standard;

impl Catalog for Standard {
    fn adapt(&self, options: &mut Options) -> Result<(), Error> {
        // The builder makes `single` without asking for a strategy.
        if options.strategy == "single" {
            allow_single_process()?;
        }
        adapt_to_launcher(options)
    }

    fn ranks_with_own_devices(&self) -> Option<usize> {
        ranks_with_own_devices()
    }

    fn accelerator(&self, name: &str) -> Result<Arc<dyn Accelerator>, Error> {
        Accelerators::compiled_in().named(name)
    }

    fn announce(&self, accelerator: &dyn Accelerator, devices: usize) {
        let cluster = Cluster::detect().ok().flatten();
        if cluster.is_none_or(|cluster| cluster.is_first()) {
            Accelerators::compiled_in().announce(accelerator, devices);
        }
    }

    fn strategy(
        &self,
        options: &Options,
        accelerator: &dyn Accelerator,
        devices: usize,
    ) -> Result<Arc<dyn Strategy>, Error> {
        if let Some(own) = own_strategy(&options.strategy, accelerator, devices)? {
            return allow_single_process().and_then(|()| require_one_process(accelerator)).map(|()| own);
        }
        Ok(match options.strategy.as_str() {
            "auto" if devices == 1 => allow_single_process().map(|()| Arc::new(Single))?,
            "auto" => Arc::new(Parallel::named("ddp")?),
            name => Arc::new(Parallel::named(name)?),
        })
    }

    fn default_callbacks(&self, options: &Options, given: &[Box<dyn Callback>]) -> Vec<Box<dyn Callback>> {
        let defaults: [(bool, Box<dyn Callback>); _] = [
            (options.enable_model_summary, Box::new(ModelSummary::new())),
            (options.enable_progress_bar, Box::new(ProgressBar::new())),
            (options.enable_checkpointing, Box::new(ModelCheckpoint::new())),
            (options.enable_checkpointing, Box::new(SlurmRequeue::default())),
        ];
        let wanted = defaults.into_iter().filter_map(|(is_on, default)| is_on.then_some(default));
        not_given(wanted, given, |callback| (callback as &dyn Any).type_id())
    }

    fn default_loggers(&self, _: &Options, given: &[Box<dyn Logger>]) -> Vec<Box<dyn Logger>> {
        let defaults: [Box<dyn Logger>; _] = [Box::new(CsvLogger::new()), Box::new(CurvesLogger::new())];
        not_given(defaults, given, |logger| (logger as &dyn Any).type_id())
    }
}

fn not_given<T: ?Sized>(
    defaults: impl IntoIterator<Item = Box<T>>,
    given: &[Box<T>],
    kind: fn(&T) -> TypeId,
) -> Vec<Box<T>> {
    defaults.into_iter().filter(|default| given.iter().all(|own| kind(own) != kind(default))).collect()
}

/// Refuses a run of one process in a spawned rank that should join its job instead.
fn allow_single_process() -> Result<(), Error> {
    fulmen_collectives::internal::work_alone().map_err(|refusal| Error::Config(refusal.to_string()))
}

/// An accelerator's own strategy has no ranks, so each of several launched processes would do all the work.
fn require_one_process(accelerator: &dyn Accelerator) -> Result<(), Error> {
    siblings()?.map_or(Ok(()), |siblings| {
        let name = accelerator.name();
        Err(Error::Config(format!("{siblings}, but one drives all of `{name}`; start the program directly")))
    })
}
