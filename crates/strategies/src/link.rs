//! A strategy's connection to the other processes.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use fulmen_collectives::Group;

use crate::buckets::Buckets;
use crate::membership::Membership;

/// It is connected during a run of more than one process.
#[derive(Clone, Default)]
pub(crate) struct Link(Arc<Mutex<Option<(Membership, Buckets)>>>);

impl Link {
    fn lock(&self) -> MutexGuard<'_, Option<(Membership, Buckets)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn connect(&self, membership: Membership) {
        *self.lock() = Some((membership, Buckets::default()));
    }

    pub(crate) fn abort(&self, cause: &str) {
        self.lock().iter().for_each(|(membership, _)| membership.abort(cause));
    }

    pub(crate) fn disconnect(&self) -> Option<Membership> {
        self.lock().take().map(|(membership, _)| membership)
    }

    /// Runs a collective, or gives `alone` in a job of one process.
    pub(crate) fn collective<T>(
        &self,
        alone: impl FnOnce() -> T,
        call: impl FnOnce(&mut Group, &mut Buckets) -> Result<T>,
    ) -> Result<T> {
        match self.lock().as_mut() {
            Some((membership, buckets)) => membership.with_group(|group| call(group, buckets)),
            None => Ok(alone()),
        }
    }
}
