//! A local copy of all of a run's files but its checkpoints. Loggers append to it, and what changes is uploaded.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use super::lease::{Lease, locked};
use crate::bucket::{Address, Listed, ObjectReader, Version, if_found};
use crate::checkpoint::Lock;
use crate::checkpoint::names::FOLDER;
use crate::error::{Error, Result};
use crate::fs::file_id;

/// A file up to this size is written on condition that no other job has, which takes a single request.
const LARGEST_CONDITIONAL: u64 = 64 << 20;

/// A file that goes when it is older was taken by a cleaner of temporary files, and stays in the bucket.
const OLDEST_REMOVED: Duration = Duration::from_secs(6 * 3600);

/// Changes whenever a file is appended to or replaced.
type Stamp = (u64, Option<(u64, u64)>, Option<SystemTime>);

fn stamp(path: &Path, file: &Metadata) -> Stamp {
    (file.len(), file_id(path).ok(), file.modified().ok())
}

pub(super) struct Mirror {
    run: Address,
    /// It has the name of the run, which a logger may use.
    pub(super) dir: PathBuf,
    _parent: TempDir,
    /// Each file as it was last copied.
    copied: Mutex<BTreeMap<String, (Stamp, Option<Version>)>>,
}

fn is_mirrored(key: &str) -> bool {
    let is_draft =
        key.rsplit('/').next().is_some_and(|name| name.starts_with('.') && name.ends_with(".partial"));
    key.split('/').next() != Some(FOLDER) && Lock::path("".as_ref()) != Path::new(key) && !is_draft
}

impl Mirror {
    pub(super) fn download(run: &Address, objects: &[Listed]) -> Result<Self> {
        let _parent = TempDir::with_prefix("fulmen-run-")
            .map_err(Error::io("create a folder in", &std::env::temp_dir()))?;
        let (dir, mut copied) = (_parent.path().join(run.split_last().1), BTreeMap::new());
        fs::create_dir(&dir).map_err(Error::io("create", &dir))?;
        // Some consoles mark a folder with an empty object.
        let is_folder = |key: &str| {
            objects.iter().any(|other| other.key.strip_prefix(key).is_some_and(|it| it.starts_with('/')))
        };
        for Listed { key, size, .. } in
            objects.iter().filter(|it| is_mirrored(&it.key) && !(it.size == 0 && is_folder(&it.key)))
        {
            let (object, path) = (run.join(key), dir.join(key));
            let download = || {
                fs::create_dir_all(path.parent().expect("it is in the mirror"))?;
                let version = if *size <= LARGEST_CONDITIONAL {
                    let (content, version) = object.bucket.read(&object.key)?;
                    fs::write(&path, content).map(|()| Some(version))?
                } else {
                    io::copy(&mut ObjectReader::new(object.clone(), *size), &mut File::create(&path)?)
                        .map(|_| None)?
                };
                Ok((stamp(&path, &path.metadata()?), version))
            };
            copied.insert(key.clone(), download().map_err(object.failed("download"))?);
        }
        Ok(Self { run: run.clone(), dir, _parent, copied: Mutex::new(copied) })
    }

    /// Brings the bucket up to the files as they are now, or later.
    pub(super) fn upload(&self, lease: &Lease) -> Result<()> {
        let (mut copied, mut present) = (locked(&self.copied), BTreeMap::new());
        lease.require_held()?;
        scan(&self.dir, "", &mut present).map_err(Error::io("read", &self.dir))?;
        if !Lock::path(&self.dir).exists() {
            let cause = io::Error::other("this local copy of the run was removed while the run was live");
            return Err(Error::io("upload", &self.dir)(cause));
        }
        let gone = copied.extract_if(.., |key, _| !present.contains_key(key));
        let is_recent = |at: SystemTime| at.elapsed().unwrap_or_default() < OLDEST_REMOVED;
        let removed = gone.filter(|(_, ((.., modified), _))| modified.is_some_and(is_recent));
        let removed = Vec::from_iter(removed.map(|(key, _)| self.run.key_of(&key)));
        present.retain(|key, now| copied.get(key).is_none_or(|(then, _)| then != now));
        if present.is_empty() && removed.is_empty() {
            return Ok(());
        }
        // This process may have been frozen, and replaced meanwhile.
        lease.update(|_| ())?;
        for (key, now) in present {
            let expected = copied.get(&key).and_then(|(_, version)| version.clone());
            let version = self.upload_file(&key, now.0, expected, lease)?;
            copied.insert(key, (now, version));
        }
        self.run.delete_or_warn(&removed);
        Ok(())
    }

    fn upload_file(
        &self,
        key: &str,
        size: u64,
        expected: Option<Version>,
        lease: &Lease,
    ) -> Result<Option<Version>> {
        let (object, path) = (self.run.join(key), self.dir.join(key));
        if size <= LARGEST_CONDITIONAL {
            let Some(content) = if_found(fs::read(&path)).map_err(Error::io("read", &path))? else {
                return Ok(expected);
            };
            match lease.note(object.bucket.swap(&object.key, &content, expected.as_ref())) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                outcome => return outcome.map(Some).map_err(object.failed("upload")),
            }
        }
        // If the run is still this job's, what is there is its own earlier attempt.
        lease.update(|_| ())?;
        let Some(file) = if_found(File::open(&path)).map_err(Error::io("read", &path))? else {
            return Ok(None);
        };
        lease.note(object.bucket.upload(&object.key, &file)).map_err(object.failed("upload"))?;
        let version = (size <= LARGEST_CONDITIONAL).then(|| lease.note(object.bucket.read(&object.key)));
        Ok(version.transpose().map_err(object.failed("read"))?.map(|(_, version)| version))
    }
}

/// Files may come and go meanwhile.
fn scan(dir: &Path, prefix: &str, found: &mut BTreeMap<String, Stamp>) -> io::Result<()> {
    for entry in if_found(fs::read_dir(dir))?.into_iter().flatten() {
        let entry = entry?;
        let key = format!("{prefix}{}", entry.file_name().display());
        match if_found(entry.metadata())?.filter(|_| is_mirrored(&key)) {
            Some(folder) if folder.is_dir() => scan(&entry.path(), &format!("{key}/"), found)?,
            Some(file) if file.is_file() => _ = found.insert(key, stamp(&entry.path(), &file)),
            _ => {}
        }
    }
    Ok(())
}
