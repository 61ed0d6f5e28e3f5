//! The contract for a job whose ranks can change, under `min_ranks`.

use anyhow::Result;

use crate::Place;

/// A job that goes on when a rank is lost, and admits new ones. Rank 0 never changes.
///
/// When a rank is lost, one and the same collective must fail on all survivors. The [`Roster`] has changed by then,
/// and later collectives are among the survivors.
pub trait Elastic: Send + Sync {
    /// The ranks as of this rank's last collective.
    fn roster(&self) -> Result<Roster>;

    /// Whether a process waits to be admitted. Only rank 0 need know.
    fn has_joiners(&self) -> bool;

    /// Takes in the processes that wait. A collective, which outlasts any loss.
    fn admit(&self) -> Result<()>;

    /// Their side of that.
    fn enter(&self) -> Result<Place>;

    /// Leaves a job that is to go on without this rank. A later `abort` must not reach it.
    fn withdraw(&self);
}

/// The ranks that are in a job at one time.
#[derive(Clone, Copy, PartialEq)]
pub struct Roster {
    /// Changes whenever the ranks do.
    pub generation: u64,
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Whether this process has come late, and has yet to [enter](Elastic::enter). It counts as the last rank.
    pub is_waiting: bool,
}
