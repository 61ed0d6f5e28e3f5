//! The lock that keeps a second run out of a folder. It dies with the process, however that ends.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Error, Result, refuse};
use crate::fs::leads_to;

#[derive(Clone)]
pub(crate) struct Lock {
    dir: PathBuf,
    file: Arc<File>,
}

impl Lock {
    pub(crate) fn path(dir: &Path) -> PathBuf {
        dir.join(".lock")
    }

    pub(crate) fn acquire(dir: &Path) -> Result<Self> {
        let path = Self::path(dir);
        // Windows cannot lock a file that is open only for appending.
        let file = File::options()
            .create(true)
            .write(true)
            .truncate(false)
            .open(&path)
            .map_err(Error::io("write", &path))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                refuse!("{} is in use by a live run; wait for it, or choose another run_dir", dir.display())
            }
            Err(TryLockError::Error(cause)) => {
                tracing::warn!(
                    "cannot lock {} ({cause}), so nothing keeps a second run out of it",
                    dir.display()
                );
            }
        }
        Ok(Self { dir: dir.to_owned(), file: Arc::new(file) })
    }

    /// Fails once the folder's path no longer leads to this lock. Another run may have the path by then.
    pub(crate) fn require_held(&self) -> Result<()> {
        if leads_to(&Self::path(&self.dir), &self.file) {
            return Ok(());
        }
        let cause = "it was removed or moved while the run was live, so the run writes nothing more there";
        Err(Error::io("write to", &self.dir)(std::io::Error::other(cause)))
    }

    /// Closing is not enough: another thread's child holds the descriptor between fork and exec.
    pub(crate) fn release(&self) {
        let _ = self.file.unlock();
    }
}
