//! A job that goes on when ranks are lost, and admits new ones. It is no part of the API.
//!
//! A collective in such a job either completes on all surviving ranks, or gives them all [`Error::RanksLost`]. The
//! group is then the survivors', numbered anew in their old order, and can be used at once.

use super::{Collective, Group};
use crate::{
    Error, Result,
    transport::{Stall, View, WaitLimit},
};

#[doc(hidden)]
impl Group {
    /// Changes whenever the ranks do.
    pub fn generation(&mut self) -> u64 {
        self.transport.elastic().map_or(0, |elastic| elastic.view().generation)
    }

    /// The rank that each rank was launched as.
    pub fn launched_ranks(&mut self) -> Vec<usize> {
        let size = self.size;
        self.transport.elastic().map_or_else(|| (0..size).collect(), |elastic| elastic.view().slots.clone())
    }

    /// Whether this process has come late, and must [`enter`](Self::enter) before any collective.
    pub fn is_joining(&mut self) -> bool {
        self.transport.elastic().is_some_and(|elastic| elastic.view().rank_of(self.slot).is_none())
    }

    /// Whether any process waits in [`enter`](Self::enter). Only rank 0 knows.
    pub fn has_joiners(&mut self) -> bool {
        self.transport.elastic().is_some_and(|elastic| elastic.has_joiners())
    }

    /// Takes in the processes that wait. A collective.
    pub fn admit(&mut self) -> Result<()> {
        self.usable()?;
        let (call, limit) = (Collective::Admit.call(0), WaitLimit::Within(self.timeout));
        let Some(elastic) = self.transport.elastic() else { return Ok(()) };
        let outcome = elastic.admit(call.encode(), limit);
        self.check_admission(outcome)
    }

    /// Waits until the job admits this process.
    pub fn enter(&mut self) -> Result<()> {
        self.usable()?;
        let Some(elastic) = self.transport.elastic() else { return Ok(()) };
        let outcome = elastic.enter();
        self.check_admission(outcome)
    }

    /// Turns away the processes that wait, and any that come later.
    pub fn admit_no_more(&mut self) {
        self.transport.elastic().into_iter().for_each(|elastic| elastic.admit_no_more());
    }

    /// Leaves a job that is to go on without this rank, which must not be rank 0.
    pub fn withdraw(&mut self) {
        if let Some(elastic) = self.transport.elastic() {
            elastic.withdraw();
            self.broken.get_or_insert(Error::InvalidArgument("this rank has left the job".to_owned()));
        }
    }

    fn check_admission(&mut self, outcome: Result<(), Stall>) -> Result<()> {
        match outcome {
            Err(Stall::Regrouped(view)) if view.lost.is_empty() => {
                self.adopt(&view);
                Ok(())
            }
            outcome => self.check_outcome(Collective::Admit.call(0), outcome),
        }
    }

    /// A process that is still joining counts as the last rank.
    pub(super) fn adopt(&mut self, view: &View) {
        let members = view.slots.len();
        (self.rank, self.size) =
            view.rank_of(self.slot).map_or((members, members + 1), |rank| (rank, members));
    }
}
