//! What `ddp` means on XLA's devices.

use anyhow::{Result, ensure};
use fulmen_core::options::Options;
use fulmen_core::{Strategy, Topology};

/// A replica on each core, which takes a whole `batch_size` as a rank of `ddp` does. They share one process,
/// because libtpu gives all of a host's cores to the first that asks.
#[derive(Clone, Copy, Debug, Default)]
pub struct PerCore;

impl Strategy for PerCore {
    fn name(&self) -> &str {
        "ddp"
    }

    fn topology(&self, devices: usize, options: &Options) -> Result<Topology> {
        let nodes = options.num_nodes;
        ensure!(nodes == 1, "on XLA's devices it runs on one host, but num_nodes = {nodes}; leave that out");
        Ok(Topology::new(1, 1, devices).with_a_batch_per_device())
    }
}
