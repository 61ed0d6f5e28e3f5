//! A mesh whose ranks change.
//!
//! Every rank has all the state, so a lost one takes only its part of the work in hand with it. Work that needs such
//! parts is [repeatable](Mesh::repeatable), and changes no state before its last collective. Any other collective
//! is simply made again among the survivors.

use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Mesh;
use crate::codec;
use crate::comm::{Elastic, distributed};
use crate::error::{Result, guard_own};

impl Mesh {
    fn elastic(&self) -> Option<&dyn Elastic> {
        self.elastic.as_deref()
    }

    pub(crate) fn is_elastic(&self) -> bool {
        self.elastic.is_some()
    }

    /// Changes whenever the ranks do.
    pub(crate) fn generation(&self) -> u64 {
        self.world.generation()
    }

    /// Runs `work`, and gives `None` on all survivors if a rank was lost in one of its collectives.
    pub(crate) fn repeatable<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        self.world.is_in_repeatable.store(true, Relaxed);
        let outcome = guard_own(work);
        self.world.is_in_repeatable.store(false, Relaxed);
        match outcome {
            Err(_) if self.regroup() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub(super) fn despite_losses<T>(&self, mut collective: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match collective() {
                Err(_) if !self.world.is_in_repeatable.load(Relaxed) && self.regroup() => {}
                outcome => return outcome,
            }
        }
    }

    /// Says whether the ranks have changed. An error cannot tell, since a step or a wrapper may have replaced it.
    fn regroup(&self) -> bool {
        let roster = self.elastic().and_then(|elastic| elastic.roster().ok());
        let Some(roster) = roster.filter(|roster| roster.generation != self.generation()) else {
            return false;
        };
        self.coordinator.iter().for_each(|coordinator| coordinator.restart());
        self.world.set(roster);
        true
    }

    pub(crate) fn has_joiners(&self) -> bool {
        self.is_first() && self.elastic().is_some_and(Elastic::has_joiners)
    }

    /// Whether this process has come late, and has yet to take its first step. Its collectives involve no other
    /// rank until then, and its errors do not fail the job.
    pub(crate) fn is_joining(&self) -> bool {
        self.world.is_joining.load(Relaxed)
    }

    /// Takes in the processes that wait in [`enter`](Self::enter). A collective.
    pub(crate) fn admit(&self) -> Result<()> {
        self.elastic().map_or(Ok(()), |elastic| distributed(|| elastic.admit()))?;
        self.regroup();
        let agreed = self.world.agreed().clone();
        self.hand_over(agreed).map(drop)
    }

    pub(crate) fn enter(&mut self) -> Result<()> {
        self.place = self.elastic().map_or(Ok(self.place), |elastic| distributed(|| elastic.enter()))?;
        self.regroup();
        let agreed = self.hand_over(Default::default())?;
        *self.world.agreed() = agreed;
        Ok(())
    }

    /// A broadcast that joiners take part in.
    pub(crate) fn hand_over<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        let mut bytes = distributed(|| codec::to_bytes(&value))?;
        self.hand_over_bytes(&mut bytes)?;
        distributed(|| codec::from_bytes(&bytes))
    }

    pub(crate) fn hand_over_bytes(&self, bytes: &mut Vec<u8>) -> Result<()> {
        let Some(coordinator) = &self.coordinator else { return Ok(()) };
        self.despite_losses(|| {
            coordinator.settle()?;
            distributed(|| self.backend.broadcast(bytes))
        })
    }

    pub(crate) fn finish_joining(&self) {
        self.world.is_joining.store(false, Relaxed);
    }

    /// Leaves the job, which goes on without this rank.
    pub(crate) fn withdraw(&self) {
        self.elastic().into_iter().for_each(Elastic::withdraw);
    }
}
