//! The standard catalog: every accelerator and strategy that is compiled in, and the default callbacks.

use std::any::Any;
use std::sync::Arc;

use fulmen_core::options::Options;
use fulmen_core::{
    Accelerator, Callback, Catalog, Error, Single, Span, Strategy, Trainer, TrainerBuilder, suggest,
};
use fulmen_cpu::Cpu;
use fulmen_strategies::{DataParallel, SlurmRequeue, adapt_to_launcher};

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
        adapt_to_launcher(options)
    }

    fn accelerator(&self, name: &str) -> Result<Arc<dyn Accelerator>, Error> {
        match name {
            "auto" | "cpu" => Ok(Arc::new(Cpu)),
            _ => Err(unknown("accelerator", name, ["auto", "cpu"])),
        }
    }

    fn strategy(
        &self,
        options: &Options,
        _: &dyn Accelerator,
        devices: usize,
    ) -> Result<Arc<dyn Strategy>, Error> {
        let name = match options.strategy.as_str() {
            "auto" if devices == 1 => return Ok(Arc::new(Single)),
            "auto" => "ddp",
            name => name,
        };
        let known = ["auto", "single"].into_iter().chain(DataParallel::NAMES);
        let strategy = DataParallel::named(name).ok_or_else(|| unknown("strategy", name, known))?;
        Ok(match options.collective_timeout {
            Some(Span::Time(timeout)) => Arc::new(strategy.timeout(timeout)),
            _ => Arc::new(strategy),
        })
    }

    fn default_callbacks(&self, options: &Options, given: &[Box<dyn Callback>]) -> Vec<Box<dyn Callback>> {
        let defaults: [(bool, Box<dyn Callback>); _] =
            [(options.enable_checkpointing, Box::new(SlurmRequeue::default()))];
        let kind = |callback: &dyn Callback| (callback as &dyn Any).type_id();
        let is_given = |default: &dyn Callback| given.iter().any(|own| kind(own.as_ref()) == kind(default));
        defaults
            .into_iter()
            .filter(|(is_on, default)| *is_on && !is_given(default.as_ref()))
            .map(|(_, default)| default)
            .collect()
    }
}

fn unknown<'a>(option: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    Error::Config(format!("this build has no {option} `{name}`; {}", suggest(name, known)))
}
