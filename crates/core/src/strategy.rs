//! The contract that decides where slices run and how their sums meet.

use anyhow::{Context, Result};
use burn::tensor::Tensor;

use crate::options::Options;

/// A piece of work that may be moved to another thread for the length of a call.
pub type Work<'a> = &'a mut (dyn FnMut() + Send);

/// The operations of one way to spread training over devices. A strategy never has a loop of its own.
///
/// One that keeps to a single process needs only a name and a topology. With several, the trainer calls each
/// collective on all ranks in the same order, and a failed or dead rank must end the others' calls with an error.
/// A collective that is needed and missing fails the run.
///
/// To change a part of another strategy, return that from [`inner`](Self::inner), to which every default defers.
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
    /// By default they take turns.
    fn run_replicas(&self, replicas: &mut [Work<'_>]) {
        match self.inner() {
            Some(inner) => inner.run_replicas(replicas),
            None => replicas.iter_mut().for_each(|work| work()),
        }
    }

    /// Replaces each tensor by its sum over the processes, with the same bits on all of them. The tensors are
    /// flat. The gradients come in one call for each update, and buffers and norms in calls of their own.
    fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        inner_for(self, "all_reduce")?.all_reduce(tensors)
    }

    /// Replaces `parts[r]` on rank `r` by its sum over the processes. The other parts may be emptied.
    /// Only [`Division::Shards`] needs it.
    fn reduce_scatter(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        inner_for(self, "reduce_scatter")?.reduce_scatter(parts)
    }

    /// Replaces `parts[r]` by rank `r`'s. Only [`Division::Shards`] needs it.
    /// They are the model's only weights, so leave them in `parts` after an error too.
    fn all_gather_parts(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        inner_for(self, "all_gather_parts")?.all_gather_parts(parts)
    }

    /// Every process's bytes, in rank order.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        inner_for(self, "all_gather")?.all_gather(bytes)
    }

    /// Replaces `bytes` by rank 0's.
    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        inner_for(self, "broadcast")?.broadcast(bytes)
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

/// How a job's devices are grouped into processes. `batch_size` counts per process, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topology {
    /// Nodes in the job.
    pub nodes: usize,
    /// Processes on each node.
    pub processes_per_node: usize,
    /// Devices that each process drives.
    pub devices_per_process: usize,
    /// What each device holds.
    pub division: Division,
    /// Whether each device takes a whole `batch_size`, and not a share of its process's.
    pub has_a_batch_per_device: bool,
}

/// How the model and its optimizer state are divided among the devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Division {
    /// Each device has a replica of the model, and each process all of the optimizer state.
    Replicas,
    /// The same, but each process has only its share of the optimizer state and of the summed gradients.
    /// A process has one device.
    Shards,
    /// Each process has one replica, whose [stages](crate::pipeline) are spread over its devices.
    Stages,
}

impl Topology {
    /// A topology of `nodes × processes_per_node × devices_per_process` replicas.
    pub fn new(nodes: usize, processes_per_node: usize, devices_per_process: usize) -> Self {
        Self {
            nodes,
            processes_per_node,
            devices_per_process,
            division: Division::Replicas,
            has_a_batch_per_device: false,
        }
    }

    /// The same devices, divided another way.
    #[must_use]
    pub fn divided_into(self, division: Division) -> Self {
        Self { division, ..self }
    }

    /// The same devices, each of which takes a whole `batch_size`.
    #[must_use]
    pub fn with_a_batch_per_device(self) -> Self {
        Self { has_a_batch_per_device: true, ..self }
    }

    /// How many times `batch_size` the job takes at once.
    pub(crate) fn batches(&self) -> usize {
        self.world_size() * if self.has_a_batch_per_device { self.devices_per_process } else { 1 }
    }

    /// Processes in the job.
    pub fn world_size(&self) -> usize {
        self.nodes * self.processes_per_node
    }
}

/// One process's place in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// Its rank in the job.
    pub rank: usize,
    /// Its rank on its node.
    pub local_rank: usize,
    /// The job's processes that share this one's cores, itself included.
    pub processes_on_host: usize,
}

impl Place {
    /// The place of `rank`.
    pub fn new(rank: usize, local_rank: usize, processes_on_host: usize) -> Self {
        Self { rank, local_rank, processes_on_host }
    }
}

impl Default for Place {
    fn default() -> Self {
        Self::new(0, 0, 1)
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
