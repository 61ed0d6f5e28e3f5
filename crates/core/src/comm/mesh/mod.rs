//! The ranks of a job, and collectives on small host values. In a job of one process those cost nothing.

mod regrouping;

use std::sync::Arc;
use std::time::Duration;

use burn::tensor::Device;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::world::{Facts, World};
use super::{Axis, Backend, Coordinator, Elastic, Group, Interconnect, Peers, Roster, distributed};
use crate::error::{Error, Result, refuse};
use crate::{Place, Seat, Topology, codec};

/// The job's processes and devices, and this process's place among them.
#[derive(Clone)]
pub(crate) struct Mesh {
    pub(super) backend: Arc<dyn Backend>,
    /// There is none in a job of one process.
    pub(crate) coordinator: Option<Arc<Coordinator>>,
    elastic: Option<Arc<dyn Elastic>>,
    world: Arc<World>,
    /// As the job was launched. It fixes the global batch, however many ranks there are now.
    pub(crate) topology: Topology,
    /// As this process entered the run.
    pub(crate) place: Place,
}

impl Mesh {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        elastic: Option<Arc<dyn Elastic>>,
        topology: Topology,
        place: Place,
    ) -> Result<Self> {
        let (size, rank) = (topology.world_size(), place.rank);
        let elastic = elastic.filter(|_| size > 1);
        let roster = elastic.as_ref().map(|elastic| distributed(|| elastic.roster())).transpose()?;
        let world =
            Arc::new(World::new(roster.unwrap_or(Roster { generation: 0, rank, size, is_waiting: false })));
        let coordinator = (size > 1).then(|| Arc::new(Coordinator::new(backend.clone(), world.clone())));
        Ok(Self { backend, coordinator, elastic, world, topology, place })
    }

    pub(crate) fn rank(&self) -> usize {
        self.world.rank()
    }

    pub(crate) fn size(&self) -> usize {
        self.world.size()
    }

    /// Whether the job was launched as one process.
    pub(crate) fn is_alone(&self) -> bool {
        self.coordinator.is_none()
    }

    /// The coordinator, unless this process makes its collectives by itself.
    fn shared(&self) -> Option<&Coordinator> {
        self.coordinator.as_deref().filter(|_| !self.is_joining())
    }

    pub(crate) fn peers(&self, seats: Vec<Seat>, timeout: Duration) -> Peers {
        let backend = (self.size() > 1).then(|| self.backend.clone());
        Peers { seats, place: self.place, world_size: self.size(), timeout, backend }
    }

    /// The [group along](Group::along) `axis`, which the coordinator then uses too.
    pub(crate) fn group(
        &self,
        axis: Axis,
        devices: Vec<Device>,
        connect: impl FnOnce() -> anyhow::Result<Option<Box<dyn Interconnect>>>,
    ) -> Result<Group> {
        let first = devices[0].clone();
        let group = Group::along(axis, self.backend.clone(), self.world.clone(), devices, connect)?;
        if let Some(coordinator) = &self.coordinator {
            coordinator.use_devices(group.clone(), first);
        }
        Ok(group)
    }

    pub(crate) fn disconnect(&self) -> Result<()> {
        self.coordinator.iter().for_each(|coordinator| coordinator.end());
        distributed(|| self.backend.disconnect())
    }

    pub(crate) fn abort(&self, error: &Error) {
        self.coordinator.iter().for_each(|coordinator| coordinator.close(error));
        if self.is_joining() {
            self.withdraw();
        }
        self.backend.abort(&error.to_string());
    }

    pub(crate) fn is_first(&self) -> bool {
        self.rank() == 0
    }

    /// Warns once for the whole job.
    pub(crate) fn warn(&self, message: std::fmt::Arguments) {
        if self.is_first() {
            tracing::warn!("{message}");
        }
    }

    pub(crate) fn gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let Some(coordinator) = self.shared() else { return Ok(vec![value]) };
        let all = self.despite_losses(|| coordinator.all_gather(distributed(|| codec::to_bytes(&value))?))?;
        distributed(|| all.iter().map(|bytes| codec::from_bytes(bytes)).collect())
    }

    /// Every rank's `value`, merged in rank order.
    pub(crate) fn merge<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        merge: impl FnMut(T, T) -> T,
    ) -> Result<T> {
        if self.is_alone() {
            return Ok(value);
        }
        Ok(self.gather(value)?.into_iter().reduce(merge).expect("a job has a rank"))
    }

    pub(crate) fn any(&self, flag: bool) -> Result<bool> {
        self.merge(flag, |a, b| a || b)
    }

    pub(crate) fn barrier(&self) -> Result<()> {
        self.any(false).map(drop)
    }

    pub(crate) fn broadcast<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        if self.shared().is_some() { self.hand_over(value) } else { Ok(value) }
    }

    pub(crate) fn broadcast_bytes(&self, bytes: &mut Vec<u8>) -> Result<()> {
        if self.shared().is_some() { self.hand_over_bytes(bytes) } else { Ok(()) }
    }

    /// Refuses a job whose ranks differ in any of these named facts.
    pub(crate) fn require_agreement(&self, facts: impl FnOnce() -> Facts) -> Result<()> {
        if self.is_alone() {
            return Ok(());
        }
        if self.is_joining() {
            let agreed = self.world.agreed().pop_front();
            return require_alike(&agreed.unwrap_or_default(), &facts(), self.rank());
        }
        let mut all = self.gather(facts())?;
        all.iter().enumerate().try_for_each(|(rank, theirs)| require_alike(&all[0], theirs, rank))?;
        self.world.agreed().extend(self.is_elastic().then(|| all.swap_remove(0)));
        Ok(())
    }
}

fn require_alike(first: &Facts, theirs: &Facts, rank: usize) -> Result<()> {
    if let Some(name) = first.keys().chain(theirs.keys()).find(|&name| first.get(name) != theirs.get(name)) {
        let [first, other] = [first, theirs].map(|facts| facts.get(name).map_or("none", String::as_str));
        refuse!(
            "the ranks differ in {name}: rank 0 has {first}, and rank {rank} has {other}; start all alike"
        );
    }
    Ok(())
}
