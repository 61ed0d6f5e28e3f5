//! Checkpoints in an object store.

mod claim;
mod index;
mod lease;
mod mirror;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Cursor};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use claim::Claim;
use index::{INDEX_FILE, Index};
use lease::{Lease, locked};
use mirror::Mirror;

use super::listing::RecordHeader;
use super::manifest::copy_checkpoint;
use super::names::{FOLDER, LAST, MANIFEST_FILE, MARKER, check_name, is_data_file};
use super::storage::{Fill, Reader, RunStorage};
use super::{Checkpoint, Storage};
use crate::bucket::{Address, ObjectReader, if_found};
use crate::error::{Error, Result};

/// The folder in `checkpoints` that has one for each save. In that, each checkpoint has a numbered one.
const SAVES: &str = ".saves";

/// What lets a storage commit.
#[derive(Clone)]
struct Owned {
    lease: Arc<Lease>,
    mirror: Arc<Mirror>,
}

pub(crate) struct BucketStorage {
    dir: Address,
    /// As it was when the storage was opened. An owner has the current one in its lease.
    index: Index,
    owned: Option<Owned>,
    /// The folder of the save in progress, and how many checkpoints it has.
    staged: Mutex<Option<(String, usize)>>,
    /// The first that a reader has met. An owner's ends its lease.
    outage: OnceLock<String>,
}

/// No two processes, and no two calls, get the same.
fn unique_name() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::time::SystemTime::now()))
}

impl BucketStorage {
    fn new(dir: Address, index: Index, owned: Option<Owned>) -> Self {
        Self { dir, index, owned, staged: Mutex::default(), outage: OnceLock::new() }
    }

    /// For reading.
    pub(super) fn of_run(run: &Address) -> Result<Self> {
        let dir = run.join(FOLDER);
        let index = match Index::read(&dir)? {
            Some((index, _)) => index,
            None => Index::of_folders(dir.list()?.iter().map(|object| object.key.as_str())),
        };
        Ok(Self::new(dir, index, None))
    }

    /// For a rank that only puts its shards.
    pub(super) fn for_shards(run: &Address) -> Self {
        Self::new(run.join(FOLDER), Index::empty(), None)
    }

    /// For reading one checkpoint, which need not be in a run.
    pub(super) fn around(checkpoint: &Address) -> Result<Self> {
        let (dir, _) = checkpoint.split_last();
        let index = if dir.split_last().1 == FOLDER { Index::read(&dir)? } else { None };
        Ok(Self::new(dir, index.map_or_else(Index::empty, |(index, _)| index), None))
    }

    /// Reads any checkpoint, and starts again if a live run replaces it meanwhile.
    pub(super) fn open(checkpoint: &Address) -> Result<Checkpoint> {
        let (path, name) = (checkpoint.path(), checkpoint.split_last().1);
        let mut storage = Self::around(checkpoint)?;
        loop {
            let failure = match Checkpoint::read(&storage, &path) {
                Ok(checkpoint) => return Ok(checkpoint),
                Err(failure) => failure,
            };
            let earlier = std::mem::replace(&mut storage, Self::around(checkpoint)?);
            if earlier.index.checkpoints.get(name) == storage.index.checkpoints.get(name) {
                return Err(match storage.has(&path)? {
                    true => failure,
                    false if Self::of_run(checkpoint)?.is_used() => Error::checkpoint(&path, super::IS_A_RUN),
                    false => Error::checkpoint(&path, "no such checkpoint"),
                });
            }
        }
    }

    pub(super) fn has(&self, checkpoint: &Path) -> Result<bool> {
        let manifest = self.resolve(&checkpoint.join(MANIFEST_FILE));
        Ok(if_found(manifest.bucket.head(&manifest.key)).map_err(manifest.failed("read"))?.is_some())
    }

    fn with_index<T>(&self, read: impl FnOnce(&Index) -> T) -> T {
        match &self.owned {
            Some(owned) => read(&owned.lease.index()),
            None => read(&self.index),
        }
    }

    /// The object at `path`, which may go through a checkpoint's name.
    fn resolve(&self, path: &Path) -> Address {
        let below =
            path.strip_prefix(self.dir()).expect("a storage is given its own paths").to_string_lossy();
        let named = below.split_once('/').and_then(|(name, file)| {
            self.with_index(|index| Some(format!("{}/{file}", index.checkpoints.get(name)?)))
        });
        self.dir.join(named.as_deref().unwrap_or(&below))
    }

    fn request<T>(&self, request: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let Some(Owned { lease, .. }) = &self.owned else {
            let is_outage = |cause: &&io::Error| cause.kind() == io::ErrorKind::TimedOut;
            let outcome = request();
            outcome
                .as_ref()
                .err()
                .filter(is_outage)
                .map(|cause| self.outage.get_or_init(|| cause.to_string()));
            return outcome;
        };
        lease.require_held().map_err(|lost| match lost {
            Error::Io { cause, .. } => cause,
            other => io::Error::other(other),
        })?;
        lease.note(request())
    }

    fn owned(&self) -> &Owned {
        self.owned.as_ref().expect("only the run's owner changes its checkpoints")
    }

    /// Changes the index, and then removes the files that it no longer needs, also from the folder `save`.
    fn update(&self, save: Option<&str>, change: impl FnOnce(&mut Index)) -> Result<()> {
        let folders = || self.with_index(|index| BTreeSet::from_iter(index.checkpoints.values().cloned()));
        let before = folders();
        self.owned().lease.update(change)?;
        for folder in before.difference(&folders()).map(String::as_str).chain(save) {
            self.clear(folder);
        }
        Ok(())
    }

    /// A folder that was copied in may hold other files than a checkpoint's, which stay.
    fn clear(&self, folder: &str) {
        let listed = self.request(|| self.dir.bucket.list(&self.dir.key_of(folder))).unwrap_or_default();
        let is_own = |file: &str| folder.starts_with(SAVES) || file == MANIFEST_FILE || is_data_file(file);
        let keys = listed.iter().filter(|it| is_own(&it.key)).map(|it| format!("{folder}/{}", it.key));
        let unneeded = keys.filter(|key| !self.with_index(|index| index.needs(key)));
        self.dir.delete_or_warn(&Vec::from_iter(unneeded.map(|key| self.dir.key_of(&key))));
    }

    fn new_save() -> String {
        format!("{SAVES}/{}", unique_name())
    }
}

impl Storage for BucketStorage {
    fn dir(&self) -> PathBuf {
        self.dir.path()
    }

    fn list(&self) -> Vec<String> {
        self.with_index(|index| index.checkpoints.keys().cloned().collect())
    }

    fn files_in(&self, folder: &Path) -> io::Result<Vec<String>> {
        let listed = self.request(|| self.dir.bucket.list(&self.resolve(folder).key))?;
        Ok(listed.into_iter().map(|object| object.key).collect())
    }

    fn get(&self, file: &Path) -> io::Result<(Box<dyn Reader>, u64)> {
        if file.extension().is_some_and(|extension| extension == "json") {
            let content = self.read(file)?;
            let size = content.len() as u64;
            return Ok((Box::new(Cursor::new(content)), size));
        }
        let object = self.resolve(file);
        let (size, _) = self.request(|| object.bucket.head(&object.key))?;
        let lease = self.owned.as_ref().map(|owned| owned.lease.clone());
        Ok((
            Box::new(
                ObjectReader::new(object, size)
                    .on_error(move |cause| lease.iter().for_each(|it| it.note_error(cause))),
            ),
            size,
        ))
    }

    fn read(&self, file: &Path) -> io::Result<Vec<u8>> {
        Ok(self.request(|| self.dir.bucket.read(&self.resolve(file).key))?.0)
    }

    /// Through a local file, so that an upload can start again.
    fn put(&self, file: &Path, fill: Fill) -> Result<()> {
        let spool = || {
            let mut out = BufWriter::new(tempfile::tempfile()?);
            fill(&mut out)?;
            out.into_inner().map_err(io::IntoInnerError::into_error)
        };
        let spooled = spool().map_err(Error::io("write a checkpoint's file in", &std::env::temp_dir()))?;
        self.request(|| self.dir.bucket.upload(&self.resolve(file).key, &spooled))
            .map_err(Error::io("upload", file))
    }

    fn put_atomically(&self, file: &Path, content: &[u8]) -> Result<()> {
        self.put(file, Box::new(|out| out.write_all(content)))
    }

    /// Through this host, since S3 copies at most 5 GB in one request.
    fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let (mut source, _) = self.get(from).map_err(Error::io("read", from))?;
        self.put(to, Box::new(|out| io::copy(&mut source, out).map(drop)))
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        if from == to { Ok(()) } else { self.copy(from, to) }
    }

    fn stage(&self, count: usize) -> Result<Vec<PathBuf>> {
        let mut staged = locked(&self.staged);
        let save = staged.take().map_or_else(Self::new_save, |(save, _)| save);
        let (save, _) = staged.insert((save, count));
        Ok((0..count).map(|number| self.path(&format!("{save}/{number}"))).collect())
    }

    fn stage_shards(&self) -> Result<PathBuf> {
        Ok(self.path(&locked(&self.staged).insert((Self::new_save(), 0)).0))
    }

    /// Where it will stay.
    fn shard_path(&self, folder: &Path, snapshot: usize, name: &str) -> PathBuf {
        folder.join(format!("{snapshot}/{name}"))
    }

    fn commit(&self) -> Result<()> {
        let (save, count) = locked(&self.staged).take().expect("a save is staged before it is committed");
        let read = |number| {
            let folder = format!("{save}/{number}");
            let header = RecordHeader::read(self, &self.path(&folder));
            self.owned().lease.require_held()?;
            let header =
                header.ok_or_else(|| Error::checkpoint(&self.path(&folder), "it cannot be read back"))?;
            header.names.iter().try_for_each(|name| check_name(name)).map(|()| (folder, header))
        };
        let all = (0..count).map(read).collect::<Result<Vec<_>>>()?;
        let (is_exact, Owned { lease, mirror }) =
            (all.iter().any(|(_, header)| header.is_exact), self.owned());
        // A resumed run only rewinds its logs, so they must never be behind a checkpoint.
        mirror.upload(lease)?;
        self.update(Some(&save), |index| {
            for (folder, header) in &all {
                header.names.iter().for_each(|name| index.give_name(name, folder));
                header.supersedes.iter().for_each(|name| _ = index.checkpoints.remove(name));
            }
            index.has_been_resumable |= is_exact;
        })?;
        // It outlives the index, and goes along when the run is copied to a disk.
        let marker = mirror.dir.join(MARKER);
        if is_exact && !marker.exists() {
            std::fs::write(&marker, "").map_err(Error::io("write", &marker))
        } else {
            Ok(())
        }
    }

    fn abort(&self) {
        locked(&self.staged).take().into_iter().for_each(|(save, _)| self.clear(&save));
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.update(None, |index| _ = index.checkpoints.remove(name))
    }

    fn is_shared(&self) -> bool {
        let seen = self.dir.bucket.head(&self.dir.key_of(INDEX_FILE));
        seen.inspect_err(|cause| tracing::warn!("cannot read {}: {cause}", self.dir().display())).is_ok()
    }
}

impl RunStorage for BucketStorage {
    fn is_used(&self) -> bool {
        self.with_index(|index| !index.checkpoints.is_empty()) || self.has_been_resumable()
    }

    fn has_been_resumable(&self) -> bool {
        let is_marked = self.owned.as_ref().is_some_and(|owned| owned.mirror.dir.join(MARKER).exists());
        is_marked || self.with_index(|index| index.has_been_resumable)
    }

    fn require_no_outage(&self) -> Result<()> {
        self.owned.iter().try_for_each(|owned| owned.lease.require_held())?;
        self.outage
            .get()
            .map_or(Ok(()), |cause| Err(self.dir.failed("read")(io::Error::other(cause.clone()))))
    }

    fn holds(&self, checkpoint: &Path) -> bool {
        checkpoint.parent() == Some(&self.dir())
    }

    /// A commit is one write, so no name is ever lost.
    fn repair(&self, checkpoint: &Checkpoint) -> Result<bool> {
        let manifest = |checkpoint: &Path| self.resolve(&checkpoint.join(MANIFEST_FILE)).key;
        Ok(manifest(&checkpoint.path) == manifest(&self.path(LAST)))
    }

    fn source_at(&self, step: u64) -> Option<PathBuf> {
        self.with_index(|index| index.source.clone()).filter(|(_, at)| *at == step).map(|(run, _)| run)
    }

    fn set_source(&self, source: Option<&Path>, step: u64) -> Result<()> {
        self.update(None, |index| {
            index.source = source.map(|run| (run.to_string_lossy().as_ref().into(), step))
        })
    }

    fn import(&self, source: &dyn Storage, name: &str) -> Result<()> {
        let folder = format!("{}/0", Self::new_save());
        copy_checkpoint((source, &source.path(name)), (self, &self.path(&folder)))?;
        self.update(None, |index| index.give_name(name, &folder))
    }
}
