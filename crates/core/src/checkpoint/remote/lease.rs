//! Keeps a second job out of a run in a bucket.
//!
//! The owner keeps rewriting the index, and a newcomer takes over only if that stops. Each write is on condition that
//! the index is as the writer left it. So an owner that was only frozen can commit nothing afterwards, and nothing
//! depends on clocks that agree.

use std::io::{self, ErrorKind};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::index::{INDEX_FILE, Index, Owner};
use crate::bucket::{Address, Version, seconds_in};
use crate::error::{Error, Result, refuse};

const LEASE_VARIABLE: &str = "FULMEN_STORE_LEASE";
const LONGEST_LEASE: Duration = Duration::from_secs(86400);
/// A write that is refused although the index is unchanged has met another request, or its own earlier attempt.
const ATTEMPTS: usize = 5;

pub(super) struct Lease {
    dir: Address,
    pub(super) duration: Duration,
    /// Held during a write, which may take as long as an outage.
    version: Mutex<Option<Version>>,
    index: Mutex<Index>,
    /// Why the run may write no more.
    lost: OnceLock<String>,
}

pub(super) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Lease {
    /// Waits until the index in `dir` is free. It returns it as it is then, unless there is none.
    pub(super) fn await_vacancy(dir: &Address) -> Result<Option<(Index, Version)>> {
        let (mut found, mut since, mut changes) = (Index::read(dir)?, Instant::now(), 0);
        while let Some((Index { owner: Some(owner), revision, .. }, _)) = found.clone() {
            let lease = Duration::from_millis(owner.lease_ms).min(LONGEST_LEASE);
            if changes == 0 && since.elapsed() < lease / 16 {
                tracing::info!("waiting {lease:?}, to see whether the job that had this run still lives");
            }
            thread::sleep(lease / 16);
            let is_last_look = since.elapsed() >= lease;
            found = Index::read(dir)?;
            match &found {
                Some((index, _)) if index.revision == revision && is_last_look => break,
                // A job's last write may arrive after its death, but only one can.
                Some((index, _)) if index.revision != revision && index.owner.is_some() => {
                    (since, changes) = (Instant::now(), changes + 1);
                }
                _ => {}
            }
            if changes > 1 {
                return in_use(dir);
            }
        }
        Ok(found)
    }

    /// Takes over `index`, which is at `version`.
    pub(super) fn acquire(dir: &Address, index: Index, version: Option<Version>) -> Result<Self> {
        let duration = seconds_in(LEASE_VARIABLE, 10)?;
        let owner = Owner { id: super::unique_name(), lease_ms: duration.as_millis() as u64 };
        let (index, lost) = (Mutex::new(index), OnceLock::new());
        let lease = Self { dir: dir.clone(), duration, version: Mutex::new(version.clone()), index, lost };
        match lease.update(|index| index.owner = Some(owner.clone())) {
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::ResourceBusy => return in_use(dir),
            outcome => outcome?,
        }
        // The same write again must fail, unless the store ignores its condition.
        if let Ok(rewritten) =
            dir.bucket.swap(&dir.key_of(INDEX_FILE), &lease.index().encode(), version.as_ref())
        {
            *locked(&lease.version) = Some(rewritten);
            let run = dir.split_last().0.path();
            tracing::warn!("the store has no conditional writes, so two jobs might share {}", run.display());
        }
        Ok(lease)
    }

    pub(super) fn index(&self) -> MutexGuard<'_, Index> {
        locked(&self.index)
    }

    pub(super) fn require_held(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |cause| Err(self.error(io::Error::other(cause.clone()))))
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::io("write to", &self.dir.split_last().0.path())(cause)
    }

    /// Ends the lease if the store has been given up on, so that nothing waits for it again.
    pub(super) fn note<T>(&self, outcome: io::Result<T>) -> io::Result<T> {
        outcome.inspect_err(|cause| self.note_error(cause))
    }

    pub(super) fn note_error(&self, cause: &io::Error) {
        if cause.kind() == ErrorKind::TimedOut {
            self.lose(cause);
        }
    }

    fn lose(&self, cause: &impl ToString) {
        self.lost.get_or_init(|| cause.to_string());
    }

    /// Rewrites the index, which also renews the lease. A failure ends that.
    pub(super) fn update(&self, change: impl FnOnce(&mut Index)) -> Result<()> {
        let mut version = locked(&self.version);
        self.require_held()?;
        let before = self.index().clone();
        let mut after = Index { revision: before.revision + 1, ..before.clone() };
        change(&mut after);
        let written = self.write(&before, &after, version.clone()).inspect_err(|cause| self.lose(cause));
        *version = Some(written.map_err(|cause| self.error(cause))?);
        *self.index() = after;
        Ok(())
    }

    fn write(&self, before: &Index, after: &Index, mut version: Option<Version>) -> io::Result<Version> {
        for _ in 0..ATTEMPTS {
            match self.dir.bucket.swap(&self.dir.key_of(INDEX_FILE), &after.encode(), version.as_ref()) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                outcome => return outcome,
            }
            match Index::read(&self.dir).map_err(io::Error::other)? {
                Some((found, version)) if found == *after => return Ok(version),
                Some((found, current)) if found == *before => version = Some(current),
                Some(_) => {
                    let cause = "another job has taken the run over, so this one writes nothing more there";
                    return Err(io::Error::new(ErrorKind::ResourceBusy, cause));
                }
                None => thread::sleep(Duration::from_millis(200)),
            }
        }
        Err(io::Error::other("its index was removed while the run was live, or cannot be replaced"))
    }

    /// The index stays even if it lists nothing, since removing it could not be made conditional.
    pub(super) fn release(&self) {
        _ = self.update(|index| index.owner = None);
        self.lose(&"the run has ended");
    }
}

fn in_use<T>(dir: &Address) -> Result<T> {
    let run = dir.split_last().0.path();
    refuse!("{} is in use by a live run; wait for it, or choose another run_dir", run.display())
}
