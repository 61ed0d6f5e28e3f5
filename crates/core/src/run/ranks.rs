//! Typed collectives over a strategy's bytes. In a job of one process they cost nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::tensor::Tensor;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result, guard, refuse};
use crate::{Place, Strategy, Trainer, codec};

#[derive(Clone)]
pub(crate) struct Ranks {
    pub(crate) strategy: Arc<dyn Strategy>,
    pub(crate) place: Place,
    pub(crate) size: usize,
}

fn distributed<T>(call: impl FnOnce() -> anyhow::Result<T>) -> Result<T> {
    guard(call).map_err(|cause| Error::unwrap_or(cause, Error::Distributed))
}

impl Ranks {
    pub(crate) fn connect(Trainer { strategy, topology, options, .. }: &Trainer) -> Result<Self> {
        let place = distributed(|| strategy.connect(topology, options))?;
        Ok(Self { strategy: strategy.clone(), place, size: topology.world_size() })
    }

    /// A strategy of one process need not have any collective.
    fn in_place(&self, collective: impl FnOnce() -> anyhow::Result<()>) -> Result<()> {
        if self.size == 1 { Ok(()) } else { distributed(collective) }
    }

    pub(crate) fn disconnect(&self) -> Result<()> {
        distributed(|| self.strategy.disconnect())
    }

    pub(crate) fn abort(&self, error: &Error) {
        self.strategy.abort(&error.to_string());
    }

    pub(crate) fn is_first(&self) -> bool {
        self.place.rank == 0
    }

    pub(crate) fn gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        if self.size == 1 {
            return Ok(vec![value]);
        }
        distributed(|| {
            self.strategy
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
        if self.size == 1 {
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
        if self.size == 1 {
            return Ok(value);
        }
        let mut bytes = distributed(|| codec::to_bytes(&value))?;
        self.broadcast_bytes(&mut bytes)?;
        distributed(|| codec::from_bytes(&bytes))
    }

    pub(crate) fn broadcast_bytes(&self, bytes: &mut Vec<u8>) -> Result<()> {
        self.in_place(|| self.strategy.broadcast(bytes))
    }

    pub(crate) fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        self.in_place(|| self.strategy.all_reduce(tensors))
    }

    pub(crate) fn reduce_scatter(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        self.in_place(|| self.strategy.reduce_scatter(parts))
    }

    pub(crate) fn all_gather_parts(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        self.in_place(|| self.strategy.all_gather_parts(parts))
    }

    /// Refuses a job whose ranks differ in any of these named facts.
    pub(crate) fn require_agreement(&self, facts: impl FnOnce() -> BTreeMap<String, String>) -> Result<()> {
        if self.size == 1 {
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
