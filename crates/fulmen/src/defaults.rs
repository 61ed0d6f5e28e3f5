//! The standard catalog: every accelerator and strategy that is compiled in, and the default callbacks.

use std::sync::Arc;

use fulmen_core::{Accelerator, Catalog, Error, Trainer, TrainerBuilder, suggest};
use fulmen_cpu::Cpu;

/// Gives [`Trainer`] its usual entry point. It is in the prelude.
pub trait TrainerDefaults {
    /// A builder with the [`Standard`] names and defaults.
    fn builder() -> TrainerBuilder {
        TrainerBuilder::new(Standard)
    }
}

impl TrainerDefaults for Trainer {}

/// The catalog behind `Trainer::builder()`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Standard;

impl Catalog for Standard {
    fn accelerator(&self, name: &str) -> Result<Arc<dyn Accelerator>, Error> {
        match name {
            "auto" | "cpu" => Ok(Arc::new(Cpu)),
            _ => Err(Error::Config(format!(
                "there is no accelerator `{name}`; {}",
                suggest(name, ["auto", "cpu"])
            ))),
        }
    }
}
