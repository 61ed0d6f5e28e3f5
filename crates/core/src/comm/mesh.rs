//! The ranks of a job, and collectives on small host values. In a job of one process those cost nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use burn::tensor::Device;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Axis, Backend, Coordinator, Group, Interconnect, Peers, distributed};
use crate::error::{Error, Result, refuse};
use crate::{Place, Seat, Topology, codec};

/// The job's processes and devices, and this process's place among them.
#[derive(Clone)]
pub(crate) struct Mesh {
    pub(super) backend: Arc<dyn Backend>,
    /// There is none in a job of one process.
    pub(crate) coordinator: Option<Arc<Coordinator>>,
    pub(crate) topology: Topology,
    pub(crate) place: Place,
}

impl Mesh {
    pub(crate) fn new(backend: Arc<dyn Backend>, topology: Topology, place: Place) -> Self {
        let coordinator =
            (topology.world_size() > 1).then(|| Arc::new(Coordinator::new(backend.clone(), place.rank)));
        Self { backend, coordinator, topology, place }
    }

    pub(crate) fn rank(&self) -> usize {
        self.place.rank
    }

    pub(crate) fn size(&self) -> usize {
        self.topology.world_size()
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
        let group = Group::along(axis, (self.backend.clone(), self.rank(), self.size()), devices, connect)?;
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
        let Some(coordinator) = &self.coordinator else { return Ok(vec![value]) };
        distributed(|| {
            coordinator
                .all_gather(codec::to_bytes(&value)?)?
                .iter()
                .map(|bytes| codec::from_bytes(bytes))
                .collect()
        })
    }

    /// Every rank's `value`, merged in rank order.
    pub(crate) fn merge<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        merge: impl FnMut(T, T) -> T,
    ) -> Result<T> {
        if self.size() == 1 {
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
        if self.size() == 1 {
            return Ok(value);
        }
        let mut bytes = distributed(|| codec::to_bytes(&value))?;
        self.broadcast_bytes(&mut bytes)?;
        distributed(|| codec::from_bytes(&bytes))
    }

    pub(crate) fn broadcast_bytes(&self, bytes: &mut Vec<u8>) -> Result<()> {
        let Some(coordinator) = &self.coordinator else { return Ok(()) };
        coordinator.settle()?;
        distributed(|| self.backend.broadcast(bytes))
    }

    /// Refuses a job whose ranks differ in any of these named facts.
    pub(crate) fn require_agreement(&self, facts: impl FnOnce() -> BTreeMap<String, String>) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let all = self.gather(facts())?;
        for (rank, theirs) in all.iter().enumerate() {
            if let Some(name) =
                all[0].keys().chain(theirs.keys()).find(|&name| all[0].get(name) != theirs.get(name))
            {
                let [first, other] =
                    [&all[0], theirs].map(|facts| facts.get(name).map_or("none", String::as_str));
                refuse!(
                    "the ranks differ in {name}: rank 0 has {first}, and rank {rank} has {other}; start all alike"
                );
            }
        }
        Ok(())
    }
}
