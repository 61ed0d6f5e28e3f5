//! Rank 0's hold on a run in a bucket.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::index::{INDEX_FILE, Index};
use super::lease::Lease;
use super::mirror::Mirror;
use super::{BucketStorage, Owned, SAVES};
use crate::bucket::Address;
use crate::checkpoint::names::FOLDER;
use crate::error::{Error, Result, refuse};

/// Logs are also uploaded with every checkpoint, and at the end.
const UPLOAD_INTERVAL: Duration = Duration::from_secs(30);

/// Dropping it frees the run for the next job.
pub(crate) struct Claim {
    run: Address,
    owned: Owned,
    repeated: Vec<Repeated>,
}

impl Claim {
    pub(crate) fn new(run: Address) -> Result<Self> {
        if run.key.is_empty() {
            refuse!("run_dir = {} is a whole bucket; give the run a path in it", run.path().display());
        }
        let dir = run.join(FOLDER);
        let found = Lease::await_vacancy(&dir)?;
        // Listed before the takeover, so that a process that freezes here never removes a later owner's save.
        let stored = dir.list()?;
        let keys = || stored.iter().map(|object| object.key.as_str());
        if found.is_none() && keys().any(|key| key.starts_with(SAVES)) {
            let reason = format!(
                "it has saves but no {INDEX_FILE}; restore that, or resume one of the folders in {SAVES} elsewhere"
            );
            return Err(Error::checkpoint(&dir.path(), reason));
        }
        let (index, version) =
            found.map_or_else(|| (Index::of_folders(keys()), None), |(it, at)| (it, Some(at)));
        let is_leftover = |key: &&str| key.starts_with(SAVES) && !index.needs(key);
        let leftovers = Vec::from_iter(keys().filter(is_leftover).map(|key| dir.key_of(key)));

        let lease = Arc::new(Lease::acquire(&dir, index, version)?);
        let renewed = lease.clone();
        let renewal = Repeated::every(lease.duration / 4, move || renewed.update(|_| ()));
        let renewal = renewal.map_err(run.failed("start a thread to write"))?;
        let mirror = run.list().and_then(|objects| Mirror::download(&run, &objects));
        let owned = Owned { mirror: Arc::new(mirror.inspect_err(|_| lease.release())?), lease };
        let mut claim = Self { run, owned: owned.clone(), repeated: vec![renewal] };
        let uploads = Repeated::every(UPLOAD_INTERVAL, move || owned.mirror.upload(&owned.lease));
        claim.repeated.push(uploads.map_err(claim.run.failed("start a thread to write"))?);
        dir.delete_or_warn(&leftovers);
        Ok(claim)
    }

    pub(crate) fn local_dir(&self) -> &Path {
        &self.owned.mirror.dir
    }

    pub(crate) fn storage(&self) -> BucketStorage {
        BucketStorage::new(self.run.join(FOLDER), Index::empty(), Some(self.owned.clone()))
    }

    pub(crate) fn require_held(&self) -> Result<()> {
        self.owned.lease.require_held()
    }

    pub(crate) fn upload_files(&self) -> Result<()> {
        self.owned.mirror.upload(&self.owned.lease)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let lease = &self.owned.lease;
        // After a loss, the threads may be waiting out an outage that has already been reported.
        let threads = self.repeated.drain(..).map(|repeated| repeated.thread);
        Vec::from_iter(threads)
            .into_iter()
            .filter(|_| lease.require_held().is_ok())
            .for_each(|it| _ = it.join());
        lease.release();
    }
}

/// A thread that ends when this is dropped. A failure that matters shows in the lease, or at the next save.
struct Repeated {
    thread: JoinHandle<()>,
    _stop: Sender<()>,
}

impl Repeated {
    fn every(interval: Duration, work: impl Fn() -> Result<()> + Send + 'static) -> std::io::Result<Self> {
        let (_stop, stopped) = channel();
        let repeat = move || {
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                _ = work();
            }
        };
        Ok(Self { thread: thread::Builder::new().name("fulmen-bucket".to_owned()).spawn(repeat)?, _stop })
    }
}
