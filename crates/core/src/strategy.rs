//! The contract that groups devices into processes, and connects the processes.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context, Result};
use burn::tensor::Tensor;

use crate::comm::{Backend, Elastic, Mesh, TensorCollectives, distributed, with_interconnect};
use crate::engine::{self, GradientSync, Parallelism, RankState, Sharding, StrategyParts};
use crate::error::refuse;
use crate::options::Options;
use crate::{Error, Place, Topology, Work};

/// The operations of one way to spread training over devices. A strategy never has a loop of its own.
///
/// One that keeps to a single process needs only a name and a topology. With several, the trainer calls each
/// collective on all ranks in the same order, and a failed or dead rank must end the others' calls with an error.
/// A collective that is needed and missing fails the run.
///
/// To change a part of another strategy, return that from [`inner`](Self::inner), to which every default defers.
///
/// Where the accelerator has an [`Interconnect`](crate::Interconnect), tensors travel through that, and a strategy
/// that wraps no other carries only host values. A wrapper gets the same tensor collectives with and without an
/// interconnect, and a built-in strategy inside it passes them on to the interconnect.
pub trait Strategy: Send + Sync {
    /// The name that the `strategy` option uses.
    fn name(&self) -> &str;

    /// The strategy that this one wraps.
    fn inner(&self) -> Option<&dyn Strategy> {
        None
    }

    /// Arranges `devices` on each of the `num_nodes` into processes, or says why it cannot.
    fn topology(&self, devices: usize, options: &Options) -> Result<Topology> {
        inner_for(self, "topology")?.topology(devices, options)
    }

    /// Starts or joins the job's processes, at the start of each `fit`, `validate`, `test` or `predict`.
    fn connect(&self, topology: &Topology, options: &Options) -> Result<Place> {
        if self.inner().is_none() && topology.world_size() == 1 {
            return Ok(Place::default());
        }
        inner_for(self, "connect")?.connect(topology, options)
    }

    /// Runs one piece of work for each of this process's devices, and returns when all have finished.
    /// By default they run one after another.
    fn run_replicas(&self, replicas: &mut [Work<'_>]) {
        match self.inner() {
            Some(inner) => inner.run_replicas(replicas),
            None => replicas.iter_mut().for_each(|work| work()),
        }
    }

    /// Replaces each tensor by its sum over the processes, with the same bits on all of them. The tensors are
    /// flat. The gradients come in one call for each update, and buffers and norms in calls of their own.
    /// Under `fsdp` they go to [`reduce_scatter`](Self::reduce_scatter) a block at a time, from another thread.
    fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        defer(self, "all_reduce", |route| route.all_reduce(tensors))
    }

    /// Replaces `parts[r]` on rank `r` by its sum over the processes. The other parts may be emptied.
    /// Only [`Division::Shards`](crate::Division::Shards) needs it.
    fn reduce_scatter(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        defer(self, "reduce_scatter", |route| route.reduce_scatter(parts))
    }

    /// Replaces `parts[r]` by rank `r`'s. Only [`Division::Shards`](crate::Division::Shards) needs it.
    /// They are the model's only weights, so leave them in `parts` after an error too.
    fn all_gather_parts(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        defer(self, "all_gather_parts", |route| route.all_gather_parts(parts))
    }

    /// Every process's bytes, in rank order.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        inner_for(self, "all_gather")?.all_gather(bytes)
    }

    /// Replaces `bytes` by rank 0's.
    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        inner_for(self, "broadcast")?.broadcast(bytes)
    }

    /// A new way to combine gradients for one run, in place of the sum that the topology implies. This contract is
    /// no part of the API yet.
    #[doc(hidden)]
    fn gradient_sync(&self) -> Option<Box<dyn GradientSync>> {
        self.inner().and_then(Strategy::gradient_sync)
    }

    /// With [`Division::Shards`](crate::Division::Shards), how to shard the weights too. This contract is no part
    /// of the API yet.
    #[doc(hidden)]
    fn sharding(&self) -> Option<Arc<dyn Sharding>> {
        self.inner().and_then(Strategy::sharding)
    }

    /// Whether the gradients may come in several calls, from another thread. A wrapper does not inherit it.
    #[doc(hidden)]
    fn takes_buckets(&self) -> bool {
        false
    }

    /// What lets a job with `min_ranks` go on when a rank is lost. This contract is no part of the API yet.
    #[doc(hidden)]
    fn elastic(&self) -> Option<Arc<dyn Elastic>> {
        self.inner().and_then(Strategy::elastic)
    }

    /// Tells the other processes that this one has failed. It must not block.
    fn abort(&self, cause: &str) {
        self.inner().inspect(|inner| inner.abort(cause));
    }

    /// The last thing that a run does, after [`abort`](Self::abort) if it failed.
    fn disconnect(&self) -> Result<()> {
        self.inner().map_or(Ok(()), Strategy::disconnect)
    }
}

fn inner_for<'s>(strategy: &'s (impl Strategy + ?Sized), method: &str) -> Result<&'s dyn Strategy> {
    let missing =
        || format!("the strategy `{}` needs `{method}` here; implement that, or `inner`", strategy.name());
    strategy.inner().with_context(missing)
}

pub(crate) fn innermost(strategy: &dyn Strategy) -> &dyn Strategy {
    strategy.inner().map_or(strategy, innermost)
}

/// Passes a tensor collective on to the inner strategy. One that has none may still be given an interconnect.
fn defer(
    strategy: &(impl Strategy + ?Sized),
    method: &str,
    mut collective: impl FnMut(&dyn TensorCollectives) -> Result<()>,
) -> Result<()> {
    match inner_for(strategy, method) {
        Ok(inner) => collective(&AsBackend(inner)),
        Err(missing) => with_interconnect(&mut collective).unwrap_or(Err(missing)),
    }
}

/// Refuses a `min_ranks` that the job cannot honour.
pub(crate) fn check_min_ranks(
    strategy: &dyn Strategy,
    topology: &Topology,
    options: &Options,
) -> Result<(), Error> {
    let Some(least) = options.min_ranks else { return Ok(()) };
    let has_one_state =
        strategy.gradient_sync().is_none_or(|sync| sync.rank_state() == RankState::Replicated);
    if strategy.elastic().is_none() || !has_one_state {
        refuse!(
            "min_ranks needs several processes that each have all the state, and strategy = `{}` does not; \
             choose `ddp`, `ddp_spawn`, `ddp2` or `pipeline`, or leave it out",
            strategy.name()
        );
    }
    match topology.world_size() {
        1 => refuse!("min_ranks = {least} is set for a job of one process; give it more, or leave it out"),
        size if least > size => refuse!("min_ranks = {least} is above the job's {size} processes; lower it"),
        _ => Ok(()),
    }
}

/// Starts or joins the job.
pub(crate) fn connect(
    strategy: &Arc<dyn Strategy>,
    topology: Topology,
    options: &Options,
) -> Result<Mesh, Error> {
    let place = distributed(|| strategy.connect(&topology, options))?;
    let elastic = options.min_ranks.and_then(|_| strategy.elastic());
    Mesh::new(Arc::new(AsBackend(strategy.clone())), elastic, topology, place)
}

/// How the engine is to use this process's devices.
pub(crate) fn parallelism(
    strategy: &Arc<dyn Strategy>,
    topology: &Topology,
    options: &Options,
) -> Parallelism {
    let runner = strategy.clone();
    let parts = StrategyParts {
        run_replicas: Box::new(move |replicas| runner.run_replicas(replicas)),
        gradient_sync: strategy.gradient_sync(),
        sharding: strategy.sharding(),
        takes_buckets: strategy.takes_buckets(),
    };
    engine::select(topology, options, parts)
}

/// A pointer to a strategy, as the layers below see it.
struct AsBackend<P>(P);

impl<'s, P: Deref<Target = dyn Strategy + 's>> TensorCollectives for AsBackend<P> {
    fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        self.0.all_reduce(tensors)
    }

    fn reduce_scatter(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        self.0.reduce_scatter(parts)
    }

    fn all_gather_parts(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        self.0.all_gather_parts(parts)
    }
}

impl Backend for AsBackend<Arc<dyn Strategy>> {
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.0.all_gather(bytes)
    }

    fn all_gather_unwrapped(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        innermost(self.0.as_ref()).all_gather(bytes)
    }

    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        self.0.broadcast(bytes)
    }

    fn abort(&self, cause: &str) {
        self.0.abort(cause);
    }

    fn disconnect(&self) -> Result<()> {
        self.0.disconnect()
    }

    fn is_wrapper(&self) -> bool {
        self.0.inner().is_some()
    }
}

/// One device in one process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Single;

impl Strategy for Single {
    fn name(&self) -> &str {
        "single"
    }

    fn topology(&self, devices: usize, options: &Options) -> Result<Topology> {
        let nodes = options.num_nodes;
        anyhow::ensure!(
            devices == 1 && nodes == 1,
            "it runs on one device, but devices = {devices} and num_nodes = {nodes}; choose `ddp`, or one device"
        );
        Ok(Topology::new(1, 1, 1))
    }
}
