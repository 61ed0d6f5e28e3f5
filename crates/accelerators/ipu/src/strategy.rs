//! The `ipu` strategy.

use anyhow::{Result, ensure};
use fulmen_core::options::Options;
use fulmen_core::{Strategy, Topology};

/// One process with a replica on each IPU. `batch_size` is cut over the replicas, as under `dp`, and
/// accumulation multiplies it.
///
/// The update is computed once and copied to the other replicas, so random rounding cannot make them differ.
#[derive(Clone, Copy, Debug, Default)]
pub struct IpuStrategy;

impl Strategy for IpuStrategy {
    fn name(&self) -> &str {
        "ipu"
    }

    fn topology(&self, devices: usize, options: &Options) -> Result<Topology> {
        let nodes = options.num_nodes;
        ensure!(nodes == 1, "it runs on one node, but num_nodes = {nodes}; leave that out");
        Ok(Topology::new(1, 1, devices))
    }
}
