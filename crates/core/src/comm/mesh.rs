//! The ranks of a job, and collectives on small host values. In a job of one process those cost nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Backend;
use crate::error::{Error, Result, guard, refuse};
use crate::{Place, Topology, codec};

/// The job's processes and devices, and this process's place among them.
#[derive(Clone)]
pub(crate) struct Mesh {
    pub(super) backend: Arc<dyn Backend>,
    pub(crate) topology: Topology,
    pub(crate) place: Place,
}

pub(crate) fn distributed<T>(call: impl FnOnce() -> anyhow::Result<T>) -> Result<T> {
    guard(call).map_err(|cause| Error::unwrap_or(cause, Error::Distributed))
}

impl Mesh {
    pub(crate) fn new(backend: Arc<dyn Backend>, topology: Topology, place: Place) -> Self {
        Self { backend, topology, place }
    }

    pub(crate) fn rank(&self) -> usize {
        self.place.rank
    }

    pub(crate) fn size(&self) -> usize {
        self.topology.world_size()
    }

    pub(crate) fn disconnect(&self) -> Result<()> {
        distributed(|| self.backend.disconnect())
    }

    pub(crate) fn abort(&self, error: &Error) {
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
        if self.size() == 1 {
            return Ok(vec![value]);
        }
        distributed(|| {
            self.backend
                .all_gather(&codec::to_bytes(&value)?)?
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
        if self.size() == 1 { Ok(()) } else { distributed(|| self.backend.broadcast(bytes)) }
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
