//! How names in the options become accelerators and strategies.

use std::sync::Arc;

use crate::error::{Result, refuse};
use crate::options::Options;
use crate::strategy::Single;
use crate::{Accelerator, Callback, Logger, Strategy};

/// What a program has compiled in, and what it wants by default. The `fulmen` crate has the standard
/// one; a test can describe hardware that it does not have with another.
#[allow(unused_variables)]
#[doc(alias = "registry")]
pub trait Catalog: Send + Sync {
    /// Fills in options from the surroundings, such as the size of a job that a launcher started.
    fn adapt(&self, options: &mut Options) -> Result<()> {
        Ok(())
    }

    /// How many ranks a launcher has started on this node, if it may have shown each only its own devices. It is no
    /// part of the API yet.
    #[doc(hidden)]
    fn ranks_with_own_devices(&self) -> Option<usize> {
        None
    }

    /// The accelerator called `name`, which may be `auto`.
    fn accelerator(&self, name: &str) -> Result<Arc<dyn Accelerator>>;

    /// The strategy that `options` name, which may be `auto`, for a job of `devices` in all. `single`
    /// is built in and never asked for.
    fn strategy(
        &self,
        options: &Options,
        accelerator: &dyn Accelerator,
        devices: usize,
    ) -> Result<Arc<dyn Strategy>> {
        let name = &options.strategy;
        if name != "auto" {
            refuse!("the strategy `{name}` is not compiled in; build the trainer through the `fulmen` crate");
        }
        Ok(Arc::new(Single))
    }

    /// Called in every process once a trainer has been built for a job of `devices` in all.
    fn announce(&self, accelerator: &dyn Accelerator, devices: usize) {}

    /// The callbacks to add after the `given` ones.
    fn default_callbacks(&self, options: &Options, given: &[Box<dyn Callback>]) -> Vec<Box<dyn Callback>> {
        Vec::new()
    }

    /// The loggers to add before the `given` ones.
    fn default_loggers(&self, options: &Options, given: &[Box<dyn Logger>]) -> Vec<Box<dyn Logger>> {
        Vec::new()
    }
}

/// A catalog with no names, for a trainer that is given its accelerator.
pub(super) struct Bare;

impl Catalog for Bare {
    fn accelerator(&self, name: &str) -> Result<Arc<dyn Accelerator>> {
        refuse!("the accelerator `{name}` is not compiled in; build the trainer through the `fulmen` crate")
    }
}
