//! Gives checkpoints their names, in steps that the next run can finish after a kill between any two.
//!
//! A save counts as complete once `.staging` has its manifest. `.staging` stays until all names are in place.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{LocalStorage, MARKER, SHARDS, STAGING};
use crate::checkpoint::listing::RecordHeader;
use crate::checkpoint::names::{LAST, MANIFEST_FILE, PREVIOUS, RECORD_FILE, check_name, is_data_file};
use crate::checkpoint::{Checkpoint, Storage};
use crate::error::{Error, Result};

const LINKING: &str = ".linking";
const RETIRING: &str = ".retiring";
const TRASH: &str = ".trash";
const DISPLACED: &str = ".displaced";
/// Prefixes of the files that file systems and file managers leave in a folder.
const SYSTEM_FILES: [&str; 6] = [".nfs", ".fuse_hidden", ".DS_Store", "._", "desktop.ini", "Thumbs.db"];

impl LocalStorage {
    /// Gives the staged checkpoints their names. A name is replaced only if its save is before
    /// `sequence(header)`.
    pub(super) fn publish(&self, sequence: fn(&RecordHeader) -> u64) -> Result<()> {
        let staging = self.path(STAGING);
        let read = |dir: PathBuf| RecordHeader::read(self, &dir).map(|header| (dir, header));
        let own =
            read(staging.clone()).ok_or_else(|| Error::checkpoint(&staging, "it cannot be read back"))?;
        let mut all: Vec<_> = (1..).map_while(|number| read(staging.join(number.to_string()))).collect();
        all.push(own);
        for (dir, header) in &all {
            self.link_older(dir, &header.names, sequence(header))?;
        }
        if all.iter().any(|(_, header)| header.run.is_some() || header.ranks.is_some()) {
            self.delete(SHARDS)?;
        }
        if all.iter().any(|(_, header)| header.is_exact) {
            let marker = self.run_dir.join(MARKER);
            File::create(&marker).map_err(Error::io("write", &marker))?;
        }
        for (_, header) in &all {
            self.remove_older(&header.supersedes, sequence(header))?;
        }
        // The manifest goes first, so that a partly deleted `.staging` is never published.
        let manifest = staging.join(MANIFEST_FILE);
        fs::remove_file(&manifest).map_err(Error::io("remove", &manifest))?;
        self.delete(STAGING)
    }

    /// Publishes a save that was whole when its run was killed.
    pub(crate) fn recover(&self) -> Result<()> {
        let staging = self.path(STAGING);
        let is_whole = staging.join(MANIFEST_FILE).exists() && Checkpoint::read(self, &staging).is_ok();
        if is_whole { self.publish(|header| header.sequence) } else { Ok(()) }
    }

    /// Gives a checkpoint back the names that it has lost, and says whether `last` is this very checkpoint.
    pub(super) fn restore_names(&self, checkpoint: &Checkpoint) -> Result<bool> {
        let record = &checkpoint.record;
        // Under another name it is a copy, or has been retired to `previous`.
        if !record.names.iter().any(|name| checkpoint.path.ends_with(name)) {
            return Ok(false);
        }
        let linked = self.link_older(&checkpoint.path, &record.names, record.sequence)?;
        self.remove_older(&record.supersedes, record.sequence)?;
        Ok(checkpoint.path == self.path(LAST) || linked.contains(&LAST))
    }

    pub(super) fn unpublish(&self, name: &str) -> Result<()> {
        self.delete(TRASH)?;
        self.displace_foreign(name)?;
        self.rename_if_present(name, TRASH)?;
        self.delete(TRASH)
    }

    /// Those of `names` that hold an earlier save than `sequence`, or none.
    fn older<'a>(&self, names: &'a [String], sequence: u64) -> Result<Vec<&'a str>> {
        names.iter().try_for_each(|name| check_name(name))?;
        let is_older = |name: &&str| {
            RecordHeader::read(self, &self.path(name)).is_none_or(|header| header.sequence < sequence)
        };
        Ok(names.iter().map(String::as_str).filter(is_older).collect())
    }

    fn link_older<'a>(&self, source: &Path, names: &'a [String], sequence: u64) -> Result<Vec<&'a str>> {
        let older = self.older(names, sequence)?;
        older.iter().try_for_each(|name| self.link(source, name))?;
        Ok(older)
    }

    fn remove_older(&self, names: &[String], sequence: u64) -> Result<()> {
        self.older(names, sequence)?.into_iter().try_for_each(|name| self.remove(name))
    }

    /// The files are written once, and shared by hard links.
    pub(super) fn link(&self, source: &Path, name: &str) -> Result<()> {
        let linking = self.fresh_folder(LINKING)?;
        for file in entries(source).map_err(Error::io("read", source))?.into_iter().filter(is_own_file) {
            self.copy(&source.join(&file), &linking.join(&file))?;
        }
        sync_folder(&linking)?;
        // Nothing is removed until the new checkpoint has its name.
        self.delete(RETIRING)?;
        self.displace_foreign(name)?;
        if exchange(&linking, &self.path(name)) {
            self.rename_if_present(LINKING, RETIRING)?;
        } else {
            self.rename_if_present(name, RETIRING)?;
            self.rename_if_present(LINKING, name)?;
        }
        sync_folder(&self.dir())?;
        if name == LAST && self.path(RETIRING).exists() {
            self.remove(PREVIOUS)?;
            self.rename_if_present(RETIRING, PREVIOUS)?;
        }
        self.delete(RETIRING)
    }

    /// Moves `name` out of the way if removing it would take files that are no checkpoint's.
    fn displace_foreign(&self, name: &str) -> Result<()> {
        let path = self.path(name);
        let is_foreign = entries(&path).map_or(path.is_file(), |mut files| {
            files.retain(|file| {
                !SYSTEM_FILES.iter().any(|start| file.as_encoded_bytes().starts_with(start.as_bytes()))
            });
            let is_checkpoint = files.iter().any(|file| file == MANIFEST_FILE || file == RECORD_FILE);
            files.iter().any(|file| !(is_checkpoint && is_own_file(file)))
        });
        if !is_foreign {
            return Ok(());
        }
        let mut targets = (1..).map(|number| format!("{DISPLACED}/{name}-{number}"));
        let target = targets.find(|target| !self.path(target).exists()).expect("some number is free");
        fs::create_dir_all(self.path(DISPLACED)).map_err(Error::io("create", &self.path(DISPLACED)))?;
        tracing::warn!(
            "{} holds files that are no checkpoint's, so it is moved to {}",
            path.display(),
            self.path(&target).display()
        );
        self.rename_if_present(name, &target)
    }

    pub(super) fn fresh_folder(&self, name: &str) -> Result<PathBuf> {
        self.delete(name)?;
        let path = self.path(name);
        fs::create_dir_all(&path).map_err(Error::io("create", &path))?;
        Ok(path)
    }

    pub(super) fn delete(&self, name: &str) -> Result<()> {
        self.require_lock()?;
        let path = self.path(name);
        unless_absent(fs::remove_dir_all(&path)).map_err(Error::io("remove", &path))
    }

    fn rename_if_present(&self, from: &str, to: &str) -> Result<()> {
        let to = self.path(to);
        unless_absent(rename_folder(&self.path(from), &to)).map_err(Error::io("write", &to))
    }
}

fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}

/// Windows does not rename a folder while a file in it is open, as in a [`Checkpoint`], but it renames the file.
fn rename_folder(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(cause) if cfg!(windows) && cause.kind() == ErrorKind::PermissionDenied && !to.exists() => {
            move_files(from, to)
        }
        renamed => renamed,
    }
}

/// The record goes last: until a name has the new save's, the next run gives it that save again.
fn move_files(from: &Path, to: &Path) -> io::Result<()> {
    let mut files = entries(from)?;
    files.sort_by_key(|file| (file == RECORD_FILE, file != MANIFEST_FILE));
    fs::create_dir(to)?;
    files.iter().try_for_each(|file| fs::rename(from.join(file), to.join(file)))?;
    fs::remove_dir(from)
}

/// Swaps two folders in one step, where the file system can. NFS and Windows cannot, and there a name is absent
/// for the moment between two renames.
#[cfg_attr(not(any(target_os = "linux", target_os = "macos")), expect(unused_variables))]
fn exchange(a: &Path, b: &Path) -> bool {
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE).is_ok()
    }
    #[cfg(not(any(target_os = "linux", target_os = "macos")))]
    false
}

fn entries(dir: &Path) -> io::Result<Vec<OsString>> {
    fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect()
}

fn is_own_file(file: &OsString) -> bool {
    file.to_str().is_some_and(|file| file == MANIFEST_FILE || is_data_file(file))
}

fn sync_folder(dir: &Path) -> Result<()> {
    // Windows has no documented way to, and NTFS journals its renames.
    if cfg!(windows) {
        return Ok(());
    }
    match File::open(dir).and_then(|dir| dir.sync_all()) {
        // CIFS and some FUSE file systems cannot sync a folder.
        Err(cause) if matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        synced => synced.map_err(Error::io("sync", dir)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_moves_file_by_file_under_a_reader() {
        let dir = tempfile::tempdir().unwrap();
        let [from, to] = ["from", "to"].map(|name| dir.path().join(name));
        let files = [MANIFEST_FILE, "model.safetensors", RECORD_FILE];
        fs::create_dir(&from).unwrap();
        files.iter().for_each(|file| fs::write(from.join(file), file).unwrap());
        let reader = File::open(from.join(RECORD_FILE)).unwrap();
        move_files(&from, &to).unwrap();
        assert!(!from.exists());
        assert_eq!(files.map(|file| fs::read_to_string(to.join(file)).unwrap()), files);
        assert_eq!(io::read_to_string(reader).unwrap(), RECORD_FILE);
    }
}
