//! Checkpoints in a run's `checkpoints` folder, on a local or a network file system.

mod lock;
mod publish;

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

pub(crate) use lock::Lock;

use super::manifest::copy_checkpoint;
use super::names::{FOLDER, MANIFEST_FILE, MARKER};
use super::storage::{Fill, Reader, RunStorage};
use super::{Checkpoint, Storage};
use crate::error::{Error, Result, refuse};
use crate::fs::{WholeFile, file_id, file_size, path_from_bytes};

const STAGING: &str = ".staging";
const SHARDS: &str = ".shards";
const IMPORTING: &str = ".importing";
const SOURCE: &str = ".resumed-at";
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

    /// Reads the checkpoint in any folder, and starts again if a live run replaces it meanwhile.
    pub(super) fn open(dir: &Path) -> Result<Checkpoint> {
        let manifest = dir.join(MANIFEST_FILE);
        let identity =
            || (file_id(&manifest).ok(), fs::metadata(&manifest).and_then(|it| it.modified()).ok());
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
            super::IS_A_RUN
        } else {
            return Checkpoint::read(&storage, dir);
        };
        Err(Error::checkpoint(dir, reason))
    }

    /// Refuses a file system on which no save could be committed, such as a mounted bucket.
    pub(crate) fn require_renames(&self) -> Result<()> {
        let dir = Some(self.dir()).filter(|dir| dir.is_dir()).unwrap_or_else(|| self.run_dir.clone());
        let [from, to] = [".probe", ".probed"].map(|name| dir.join(name));
        let clear = || [&from, &to].map(fs::remove_dir_all);
        _ = clear();
        // Any other failure shows when the run writes, with its own cause.
        let is_made = fs::create_dir(&from).and_then(|()| File::create(from.join("file"))).is_ok();
        let renamed = if is_made { fs::rename(&from, &to) } else { Ok(()) };
        _ = clear();
        match renamed {
            Err(cause) if cause.kind() != io::ErrorKind::StorageFull => refuse!(
                "the file system of {} cannot rename a folder ({cause}), which every save does; for a mounted \
                 bucket, give its address as run_dir, such as s3://BUCKET/PATH",
                dir.display()
            ),
            _ => Ok(()),
        }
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

    fn files_in(&self, folder: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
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
        // Windows syncs only a file that is open for writing.
        let sync = |_| File::options().read(true).write(cfg!(windows)).open(to)?.sync_all();
        let copy = |_| fs::copy(from, to).and_then(sync);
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

impl RunStorage for LocalStorage {
    /// That the folder exists says nothing: it may be a link to scratch space.
    fn is_used(&self) -> bool {
        self.visible_entries().next().is_some()
            || self.has_been_resumable()
            || self.path(STAGING).join(MANIFEST_FILE).exists()
    }

    fn has_been_resumable(&self) -> bool {
        self.run_dir.join(MARKER).exists()
    }

    fn holds(&self, checkpoint: &Path) -> bool {
        let folders = checkpoint.canonicalize().ok().zip(self.dir().canonicalize().ok());
        folders.is_some_and(|(checkpoint, own)| checkpoint.parent() == Some(&own))
    }

    fn repair(&self, checkpoint: &Checkpoint) -> Result<bool> {
        self.restore_names(checkpoint)
    }

    fn source_at(&self, step: u64) -> Option<PathBuf> {
        path_from_bytes(fs::read(self.path(&format!("{SOURCE}-{step}"))).ok()?)
    }

    fn set_source(&self, source: Option<&Path>, step: u64) -> Result<()> {
        let note = self.path(&format!("{SOURCE}-{step}"));
        let Some(source) = source else { return fs::remove_file(&note).map_err(Error::io("remove", &note)) };
        fs::create_dir_all(self.dir())
            .and_then(|()| fs::write(&note, source.as_os_str().as_encoded_bytes()))
            .map_err(Error::io("write", &note))
    }

    fn import(&self, source: &dyn Storage, name: &str) -> Result<()> {
        if source.path(name).is_dir() {
            return self.link(&source.path(name), name);
        }
        let copy = self.fresh_folder(IMPORTING)?;
        copy_checkpoint((source, &source.path(name)), (self, &copy))?;
        self.link(&copy, name)?;
        self.delete(IMPORTING)
    }
}
