//! The strategies. They differ only in how devices are grouped into processes, and in what each holds.

use std::sync::Arc;
use std::thread;

use anyhow::{Result, ensure};
use burn::tensor::Tensor;
use fulmen_collectives::JobSpec;
use fulmen_collectives::internal::work_alone;
use fulmen_core::internal::{Elastic, Sharding, refuse, suggest, with_interconnect};
use fulmen_core::options::Options;
use fulmen_core::{Division, Error, Place, Strategy, Topology, Work};

use crate::buckets;
use crate::fsdp::Fsdp;
use crate::link::Link;
use crate::membership::{Membership, classify};

/// Training on several devices.
pub struct Parallel {
    kind: Kind,
    link: Link,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Dp,
    Ddp,
    DdpSpawn,
    Ddp2,
    Sharded,
    Fsdp,
    Pipeline,
}

impl Parallel {
    const NAMES: &[&str] = &["dp", "ddp", "ddp_spawn", "ddp2", "sharded", "fsdp", "pipeline"];
    const KINDS: [Kind; 7] =
        [Kind::Dp, Kind::Ddp, Kind::DdpSpawn, Kind::Ddp2, Kind::Sharded, Kind::Fsdp, Kind::Pipeline];

    /// The strategy called `name`:
    ///
    /// - `dp`: one process, with a thread for each device.
    /// - `ddp`: a process for each device. Every rank runs the whole program.
    /// - `ddp_spawn`: the same, but the code after the last trainer call runs in the caller alone.
    /// - `ddp2`: a process for each node, with a thread for each of its devices.
    /// - `sharded`: `ddp`, in which each rank keeps only its share of the optimizer state.
    /// - `fsdp`: the same for the weights and the gradients too. A block is gathered while it is used.
    /// - `pipeline`: a process for each pipeline, with the model's stages spread over its devices.
    pub fn named(name: &str) -> Result<Self, Error> {
        let Some(index) = Self::NAMES.iter().position(|known| *known == name) else {
            let serial = ["auto", "single"];
            if serial.contains(&name) {
                refuse!("`{name}` is not a parallel strategy; choose one of {}", Self::NAMES.join(", "));
            }
            let known = serial.iter().chain(Self::NAMES);
            refuse!("this build has no strategy `{name}`; {}", suggest(name, known.copied()));
        };
        Ok(Self { kind: Self::KINDS[index], link: Link::default() })
    }
}

impl Strategy for Parallel {
    fn name(&self) -> &str {
        Self::NAMES[self.kind as usize]
    }

    fn topology(&self, devices: usize, options: &Options) -> Result<Topology> {
        let nodes = options.num_nodes;
        ensure!(
            self.kind != Kind::Dp || nodes == 1,
            "it runs on one node, but num_nodes = {nodes}; choose `ddp2`"
        );
        let depth = options.pipeline_devices.unwrap_or(devices);
        ensure!(
            self.kind != Kind::Pipeline || devices.is_multiple_of(depth),
            "devices = {devices} cannot be cut into pipelines of pipeline_devices = {depth}; give a multiple"
        );
        Ok(match self.kind {
            Kind::Dp | Kind::Ddp2 => Topology::new(nodes, 1, devices),
            Kind::Ddp | Kind::DdpSpawn => Topology::new(nodes, devices, 1),
            Kind::Sharded | Kind::Fsdp => Topology::new(nodes, devices, 1).divided_into(Division::Shards),
            Kind::Pipeline => Topology::new(nodes, devices / depth, depth).divided_into(Division::Stages),
        })
    }

    fn connect(&self, topology: &Topology, options: &Options) -> Result<Place> {
        if topology.world_size() == 1 {
            if self.kind != Kind::Dp {
                crate::launch::require_no_siblings()?;
            }
            work_alone().map_err(classify)?;
            return Ok(Place::default());
        }
        let timeout = options.resolved_collective_timeout();
        let mut spec = JobSpec::new(topology.nodes, topology.processes_per_node).timeout(timeout);
        spec.min_ranks = options.min_ranks;
        // A pipeline's replicas are summed through the host.
        spec.has_interconnect = options.accelerator == "cuda" && self.kind != Kind::Pipeline;
        let (membership, place) = Membership::join(&spec)?;
        self.link.connect(membership);
        Ok(place)
    }

    fn run_replicas(&self, replicas: &mut [Work<'_>]) {
        let Some((first, others)) = replicas.split_first_mut() else { return };
        thread::scope(|scope| {
            for work in others {
                scope.spawn(work);
            }
            first();
        });
    }

    fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        with_interconnect(|devices| devices.all_reduce(tensors)).unwrap_or_else(|| {
            self.link.collective(|| (), |group, buckets| buckets.all_reduce(group, tensors))
        })
    }

    fn reduce_scatter(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        with_interconnect(|devices| devices.reduce_scatter(parts))
            .unwrap_or_else(|| self.link.collective(|| (), |group, _| buckets::reduce_scatter(group, parts)))
    }

    fn all_gather_parts(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        with_interconnect(|devices| devices.all_gather_parts(parts))
            .unwrap_or_else(|| self.link.collective(|| (), |group, _| buckets::all_gather(group, parts)))
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.link.collective(|| vec![bytes.to_vec()], |group, _| Ok(group.all_gather_bytes(bytes)?))
    }

    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        self.link.collective(|| (), |group, _| Ok(group.broadcast(0, bytes)?))
    }

    fn sharding(&self) -> Option<Arc<dyn Sharding>> {
        (self.kind == Kind::Fsdp).then(|| Arc::new(Fsdp(self.link.clone())) as _)
    }

    fn elastic(&self) -> Option<Arc<dyn Elastic>> {
        (!matches!(self.kind, Kind::Dp | Kind::Sharded | Kind::Fsdp))
            .then(|| Arc::new(self.link.clone()) as _)
    }

    fn takes_buckets(&self) -> bool {
        true
    }

    fn abort(&self, cause: &str) {
        self.link.abort(cause);
    }

    fn disconnect(&self) -> Result<()> {
        self.link
            .disconnect()
            .into_iter()
            .for_each(|membership| membership.leave(self.kind == Kind::DdpSpawn));
        Ok(())
    }
}
