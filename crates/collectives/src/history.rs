//! What this process has done so far, on all its threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) struct History {
    /// How often it has been allowed to [`work_alone`](crate::internal::work_alone).
    pub(crate) lone_runs: usize,
    /// Remembered, because `Cluster::detect` ignores the invitation once the parent is gone.
    pub(crate) is_spawned: bool,
    /// It has connected to rank 0, so rank 0 learns of any failure of the job.
    pub(crate) has_joined: bool,
    pub(crate) has_failed: bool,
    /// Rank 0 is out of reach or has gone on without this rank, so it may never print the failure.
    pub(crate) has_missed_rank_0: bool,
}

pub(crate) fn history() -> MutexGuard<'static, History> {
    static HISTORY: Mutex<History> = Mutex::new(History {
        lone_runs: 0,
        is_spawned: false,
        has_joined: false,
        has_failed: false,
        has_missed_rank_0: false,
    });
    HISTORY.lock().unwrap_or_else(PoisonError::into_inner)
}
