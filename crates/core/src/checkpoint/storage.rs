//! The contract for a place that keeps a run's checkpoints.

use std::io::{self, Read, Seek, Write};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};

use super::Checkpoint;
use crate::error::Result;

/// Writes the content of a file.
pub(super) type Fill<'a> = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + 'a>;

/// An open file. A [`Checkpoint`](super::Checkpoint) holds some, and so has these auto traits too.
pub(crate) trait Reader: Read + Seek + Send + Sync + UnwindSafe + RefUnwindSafe {}
impl<T: Read + Seek + Send + Sync + UnwindSafe + RefUnwindSafe> Reader for T {}

/// A save is staged, filled with `put`, and then committed. Only a commit gives a checkpoint a name, so whatever
/// has a name is complete. A path here need only mean something to the storage itself.
pub(crate) trait Storage: Send + Sync {
    /// The folder that the checkpoints are in.
    fn dir(&self) -> PathBuf;

    /// Where the checkpoint called `name` is or would be.
    fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    /// The names of the committed checkpoints.
    fn list(&self) -> Vec<String>;

    /// The names of the files in a staged folder.
    fn files_in(&self, folder: &Path) -> io::Result<Vec<String>>;

    /// Opens a file and gives its size. The reader keeps this content even if the file is
    /// replaced or removed later.
    fn get(&self, file: &Path) -> io::Result<(Box<dyn Reader>, u64)>;

    fn read(&self, file: &Path) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        self.get(file)?.0.read_to_end(&mut content).map(|_| content)
    }

    /// Writes a staged file. It is durable when this returns.
    fn put(&self, file: &Path, fill: Fill) -> Result<()>;

    /// Writes a small staged file that `get` sees whole or not at all.
    fn put_atomically(&self, file: &Path, content: &[u8]) -> Result<()>;

    /// Copies a staged file.
    fn copy(&self, from: &Path, to: &Path) -> Result<()>;

    /// Moves a staged file.
    fn rename(&self, from: &Path, to: &Path) -> Result<()>;

    /// An empty folder for each of the `count` checkpoints of one save. The last one's manifest must be put last.
    fn stage(&self, count: usize) -> Result<Vec<PathBuf>>;

    /// An empty folder that every rank can put its shard of one save into.
    fn stage_shards(&self) -> Result<PathBuf>;

    /// Where in that `folder` a rank puts its file `name` of the save's checkpoint number `snapshot`.
    fn shard_path(&self, folder: &Path, snapshot: usize, name: &str) -> PathBuf {
        folder.join(format!("{snapshot}-{name}"))
    }

    /// Gives the staged checkpoints the names in their records, and removes those that they supersede.
    fn commit(&self) -> Result<()>;

    /// Frees the space that a failed save took.
    fn abort(&self);

    fn remove(&self, name: &str) -> Result<()>;

    /// Whether this process sees the same storage as rank 0, which has claimed it.
    fn is_shared(&self) -> bool;
}

/// What a run needs of its storage besides, to decide how it starts.
pub(crate) trait RunStorage: Storage {
    /// Whether anything has been saved.
    fn is_used(&self) -> bool;

    /// Whether a checkpoint that resumes exactly was ever committed.
    fn has_been_resumable(&self) -> bool;

    /// Fails if a read may have failed for an outage, where its caller took that for damage.
    fn require_no_outage(&self) -> Result<()> {
        Ok(())
    }

    fn holds(&self, checkpoint: &Path) -> bool;

    /// Gives one of its checkpoints back any names that a kill has cost it, and says whether `last` is that one.
    fn repair(&self, checkpoint: &Checkpoint) -> Result<bool>;

    /// The run that this one goes on from at `step`, while it has yet to inherit that run's best checkpoints.
    fn source_at(&self, step: u64) -> Option<PathBuf>;

    fn set_source(&self, source: Option<&Path>, step: u64) -> Result<()>;

    /// Copies another run's checkpoint `name`.
    fn import(&self, source: &dyn Storage, name: &str) -> Result<()>;
}
