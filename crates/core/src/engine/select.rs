//! Turns a strategy's topology into an executor and a gradient sync. Nothing else reads [`Division`].

use super::exec::{Executor, PipelineExecutor, ReplicaExecutor, RunReplicas};
use super::sync::{AllReduce, GradientSync, ShardedOptimizer};
use crate::comm::Axis;
use crate::error::{Result, refuse};
use crate::options::Options;
use crate::{Division, Topology};

/// How a run uses its devices.
pub(crate) struct Parallelism {
    pub(super) executor: Box<dyn Executor>,
    pub(super) sync: Box<dyn GradientSync>,
    /// What gradients are summed over.
    pub(super) axis: Axis,
}

/// A strategy's `own_sync` replaces the one that its topology would get.
pub(crate) fn select(
    topology: &Topology,
    options: &Options,
    run_replicas: RunReplicas,
    own_sync: Option<Box<dyn GradientSync>>,
) -> Parallelism {
    let (executor, axis): (Box<dyn Executor>, _) = match topology.division {
        Division::Replicas | Division::Shards => {
            (Box::new(ReplicaExecutor::new(topology, options, run_replicas)), Axis::Devices)
        }
        Division::Stages => (Box::new(PipelineExecutor::new(topology, options)), Axis::Processes),
    };
    let sync = own_sync.unwrap_or_else(|| match topology.division {
        Division::Shards if topology.world_size() > 1 => Box::new(ShardedOptimizer::default()),
        _ => Box::new(AllReduce),
    });
    Parallelism { executor, sync, axis }
}

/// Refuses a topology that [`select`] cannot serve, and options that it would ignore.
pub(crate) fn check_topology(
    topology: &Topology,
    options: &Options,
    strategy: &str,
    has_own_sync: bool,
) -> Result<()> {
    match (topology.division, options.first_pipeline_option()) {
        (Division::Shards, _) if topology.devices_per_process > 1 => {
            refuse!("strategy = `{strategy}` shards over processes, so each must have one device")
        }
        (Division::Shards, _) if has_own_sync => {
            refuse!("strategy = `{strategy}` has a gradient sync that would replace its sharding; wrap `ddp`")
        }
        (Division::Stages, _) => options.check_pipeline_balance(topology.devices_per_process),
        (_, Some(name)) => {
            refuse!("{name} is set, but the strategy is `{strategy}`; choose `pipeline`, or leave it out")
        }
        (_, None) => Ok(()),
    }
}
