//! Checkpoints in a run's `checkpoints` folder, on a local or a network file system.

mod lock;
mod publish;

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

pub(crate) use lock::Lock;

use super::names::MANIFEST_FILE;
use super::storage::{Fill, Reader};
use super::{Checkpoint, Storage};
use crate::error::{Error, Result};
use crate::fs::{WholeFile, file_size};

const FOLDER: &str = "checkpoints";
const STAGING: &str = ".staging";
const SHARDS: &str = ".shards";
/// A file that says that the run has saved. It is outside `checkpoints`, so that it outlives the loss of that.
const MARKER: &str = ".checkpointed";
/// How long a name may be absent while it is replaced, on a file system that cannot swap two folders.
const LONGEST_ABSENCE: Duration = Duration::from_secs(2);

pub(crate) struct LocalStorage {
    run_dir: PathBuf,
    /// The run's lock, if this process holds it.
    lock: Option<Lock>,
}

impl LocalStorage {
    pub(crate) fn of_run(run_dir: &Path) -> Self {
        Self { run_dir: run_dir.to_owned(), lock: None }
    }

    pub(crate) fn with_lock(self, lock: Option<Lock>) -> Self {
        Self { lock, ..self }
    }

    /// The folder of the run that `checkpoint` lies in.
    pub(crate) fn run_around(checkpoint: &Path) -> Option<PathBuf> {
        let run = |path: PathBuf| Some(path.parent().filter(|it| it.ends_with(FOLDER))?.parent()?.to_owned());
        // Also try the path as it was given, because resolving a linked `checkpoints` leads out of the run.
        checkpoint.canonicalize().ok().and_then(run).or_else(|| run(std::path::absolute(checkpoint).ok()?))
    }

    /// Reads the checkpoint in any folder, and starts again if a live run replaces it meanwhile.
    pub(super) fn open(dir: &Path) -> Result<Checkpoint> {
        let identity = || fs::metadata(dir.join(MANIFEST_FILE)).ok().map(|it| (it.ino(), it.modified().ok()));
        let deadline = Instant::now() + LONGEST_ABSENCE;
        let is_being_saved = || dir.with_file_name(STAGING).is_dir() && Instant::now() < deadline;
        loop {
            let before = identity();
            match Self::open_once(dir) {
                Err(_) if !dir.exists() && is_being_saved() => thread::sleep(Duration::from_millis(1)),
                Err(_) if identity() != before => {}
                outcome => return outcome,
            }
        }
    }

    fn open_once(dir: &Path) -> Result<Checkpoint> {
        let storage = Self::of_run(dir);
        let reason = if !dir.exists() {
            "no such checkpoint folder"
        } else if !dir.is_dir() {
            "it is a file; give the checkpoint's folder"
        } else if !dir.join(MANIFEST_FILE).exists() && storage.dir().is_dir() {
            "it is a run folder; give its `checkpoints/last`, or make it the run_dir and resume `auto`"
        } else {
            return Checkpoint::read(&storage, dir);
        };
        Err(Error::checkpoint(dir, reason))
    }

    pub(crate) fn holds(&self, checkpoint: &Path) -> bool {
        let folders = checkpoint.canonicalize().ok().zip(self.dir().canonicalize().ok());
        folders.is_some_and(|(checkpoint, own)| checkpoint.parent() == Some(&own))
    }

    /// Whether a checkpoint that resumes exactly was ever committed.
    pub(crate) fn has_been_resumable(&self) -> bool {
        self.run_dir.join(MARKER).exists()
    }

    /// Whether anything has been saved. That the folder exists says nothing: it may be a link to scratch space.
    pub(crate) fn is_used(&self) -> bool {
        self.visible_entries().next().is_some()
            || self.has_been_resumable()
            || self.path(STAGING).join(MANIFEST_FILE).exists()
    }

    fn visible_entries(&self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(self.dir()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| !name.starts_with('.'))
    }

    fn require_lock(&self) -> Result<()> {
        self.lock.iter().try_for_each(Lock::require_held)
    }
}

impl Storage for LocalStorage {
    fn dir(&self) -> PathBuf {
        self.run_dir.join(FOLDER)
    }

    fn list(&self) -> Vec<String> {
        self.visible_entries().filter(|name| self.path(name).is_dir()).collect()
    }

    fn get(&self, file: &Path) -> io::Result<(Box<dyn Reader>, u64)> {
        let size = file_size(file)?;
        Ok((Box::new(File::open(file)?), size))
    }

    fn put(&self, file: &Path, fill: Fill) -> Result<()> {
        self.require_lock()?;
        let write = || {
            let mut out = BufWriter::new(File::create(file)?);
            fill(&mut out)?;
            out.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()
        };
        write().map_err(Error::io("write", file))
    }

    fn put_atomically(&self, file: &Path, content: &[u8]) -> Result<()> {
        WholeFile::replace(file, content)
    }

    /// A hard link, or a copy on a file system that has none.
    fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let copy = |_| fs::copy(from, to).and_then(|_| File::open(to)?.sync_all());
        fs::hard_link(from, to).or_else(copy).map_err(Error::io("write", to))
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        fs::rename(from, to).map_err(Error::io("write", to))
    }

    /// The last checkpoint is `.staging` itself, and the others are in numbered folders there.
    fn stage(&self, count: usize) -> Result<Vec<PathBuf>> {
        let staging = self.fresh_folder(STAGING)?;
        let others = (1..count).map(|number| self.fresh_folder(&format!("{STAGING}/{number}")));
        others.chain([Ok(staging)]).collect()
    }

    /// The folder is named for this process, so that a rank of a killed run that is still writing cannot reach it.
    fn stage_shards(&self) -> Result<PathBuf> {
        self.delete(SHARDS)?;
        self.fresh_folder(&format!("{SHARDS}/{}", std::process::id()))
    }

    fn commit(&self) -> Result<()> {
        self.publish(|_| u64::MAX)
    }

    fn abort(&self) {
        let _ = (self.delete(STAGING), self.delete(SHARDS));
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.unpublish(name)
    }

    fn is_shared(&self) -> bool {
        Lock::path(&self.run_dir).exists()
    }
}
