//! Turns a strategy's topology into an executor and a gradient sync. Nothing else reads [`Division`].

use std::sync::Arc;

use super::exec::{Executor, PipelineExecutor, ReplicaExecutor, RunReplicas};
use super::sharding::Sharding;
use super::sync::{AllReduce, FullySharded, GradientSync, ShardedOptimizer};
use crate::comm::Axis;
use crate::error::{Result, refuse};
use crate::options::Options;
use crate::{Division, Topology};

/// What a strategy brings besides its topology. Each field is from its method of that name.
pub(crate) struct StrategyParts {
    pub(crate) run_replicas: RunReplicas,
    pub(crate) gradient_sync: Option<Box<dyn GradientSync>>,
    pub(crate) sharding: Option<Arc<dyn Sharding>>,
    pub(crate) takes_buckets: bool,
}

/// How a run uses its devices.
pub(crate) struct Parallelism {
    pub(super) executor: Box<dyn Executor>,
    pub(super) sync: Box<dyn GradientSync>,
    /// What gradients are summed over.
    pub(super) axis: Axis,
    pub(super) sharding: Option<Arc<dyn Sharding>>,
    /// Whether gradients may be summed in buckets, during the backward pass.
    pub(super) takes_buckets: bool,
}

impl Parallelism {
    pub(crate) fn shards_weights(&self) -> bool {
        self.sharding.is_some()
    }
}

pub(crate) fn select(topology: &Topology, options: &Options, parts: StrategyParts) -> Parallelism {
    let StrategyParts { run_replicas, gradient_sync, sharding, takes_buckets } = parts;
    let has_ranks = topology.world_size() > 1;
    let is_sharded = has_ranks && topology.division == Division::Shards;
    let sharding = sharding.filter(|_| is_sharded);
    let (executor, axis): (Box<dyn Executor>, _) = match topology.division {
        Division::Replicas | Division::Shards => (
            Box::new(ReplicaExecutor::new(topology, options, sharding.is_some(), run_replicas)),
            Axis::Devices,
        ),
        Division::Stages => (Box::new(PipelineExecutor::new(topology, options)), Axis::Processes),
    };
    let sync = gradient_sync.unwrap_or_else(|| match &sharding {
        Some(sharding) => Box::new(FullySharded(sharding.clone())),
        None if is_sharded => Box::new(ShardedOptimizer::default()),
        None => Box::new(AllReduce),
    });
    Parallelism {
        executor,
        sync,
        axis,
        sharding,
        takes_buckets: takes_buckets && has_ranks && axis == Axis::Devices,
    }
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
        (Division::Stages, _) if options.sync_batchnorm => {
            refuse!(
                "sync_batchnorm is set, and a pipeline's chunks run one after another; choose `ddp` or `fsdp`"
            )
        }
        (Division::Stages, _) => options.check_pipeline_balance(topology.devices_per_process),
        (_, Some(name)) => {
            refuse!("{name} is set, but the strategy is `{strategy}`; choose `pipeline`, or leave it out")
        }
        (_, None) => Ok(()),
    }
}
