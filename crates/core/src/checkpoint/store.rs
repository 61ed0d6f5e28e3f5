//! A run's `checkpoints` folder. Whatever has a name in it is whole: folders appear and vanish by rename.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::manifest::{MANIFEST_FILE, file_size, may_list};
use super::{Checkpoint, RECORD_FILE, Record};
use crate::error::{Error, Result, refuse};

/// The name of the checkpoint that a run leaves when it stops.
pub const LAST: &str = "last";
/// The name of the checkpoint with the best monitored score.
pub const BEST: &str = "best";
/// The `last` before the present one, kept in case that one is damaged.
const PREVIOUS: &str = "previous";
const STAGING: &str = ".staging";
const SHARDS: &str = ".shards";
const LINKING: &str = ".linking";
const RETIRING: &str = ".retiring";
const TRASH: &str = ".trash";
/// Lies in the run folder, so that losing every checkpoint is not mistaken for never having had one.
const MARKER: &str = ".checkpointed";

#[derive(Clone)]
pub(crate) struct Store {
    dir: PathBuf,
    marker: PathBuf,
}

/// As much of a record as choosing a checkpoint needs.
#[derive(Deserialize)]
struct Glance {
    sequence: u64,
    is_exact: bool,
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let has_bad_character = name.contains(|c: char| c == '/' || c == '\\' || c.is_control());
    if name.is_empty() || name.len() > 200 || name.starts_with('.') || name == PREVIOUS || has_bad_character {
        refuse!(
            "{name:?} cannot name a checkpoint; use up to 200 bytes, no slash or leading dot, and not `{PREVIOUS}`"
        );
    }
    Ok(())
}

/// Refuses a name that a checkpoint of weights alone cannot have.
pub fn check_weights_name(name: &str) -> Result<()> {
    if name == LAST {
        refuse!("`{LAST}` must be resumable; save weights alone under another name");
    }
    check_name(name)
}

impl Store {
    pub(crate) fn of_run(run_dir: &Path) -> Self {
        Self { dir: run_dir.join("checkpoints"), marker: run_dir.join(MARKER) }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    fn glance(&self, name: &str) -> Option<Glance> {
        let path = self.path(name).join(RECORD_FILE);
        file_size(&path).ok()?;
        serde_json::from_reader(io::BufReader::new(File::open(path).ok()?)).ok()
    }

    fn listing(&self) -> Vec<(String, Option<Glance>)> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let names = entries
            .filter(|entry| entry.path().is_dir())
            .filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| !name.starts_with('.')).map(|name| (name.clone(), self.glance(&name))).collect()
    }

    pub(crate) fn next_sequence(&self) -> u64 {
        self.listing()
            .iter()
            .filter_map(|(_, glance)| Some(glance.as_ref()?.sequence.saturating_add(1)))
            .max()
            .unwrap_or(0)
    }

    /// The newest whole checkpoint that resumes exactly, or `None` if there never was one.
    pub(crate) fn newest(&self) -> Result<Option<Checkpoint>> {
        let mut candidates = self.listing();
        candidates.retain(|(_, glance)| glance.as_ref().is_none_or(|glance| glance.is_exact));
        // One that cannot even be glanced at may have been the newest, so its refusal is reported.
        candidates.sort_by_key(|(name, glance)| {
            (Reverse(glance.as_ref().map_or(u64::MAX, |glance| glance.sequence)), name != LAST, name.clone())
        });
        let mut refusals = Vec::new();
        for (name, _) in candidates {
            match Checkpoint::open(self.path(&name)) {
                Ok(checkpoint) => {
                    for refusal in refusals {
                        tracing::warn!("{refusal}; falling back to {}", checkpoint.path.display());
                    }
                    return Ok(Some(checkpoint));
                }
                Err(refusal) => refusals.push(refusal),
            }
        }
        match refusals.into_iter().next() {
            Some(refusal) => Err(refusal),
            None if self.marker.exists() => Err(Error::checkpoint(
                &self.dir,
                "this run had checkpoints, and they are gone; restore them, or start afresh in another run folder",
            )),
            None => Ok(None),
        }
    }

    /// An empty hidden folder to write a checkpoint into.
    pub(super) fn stage(&self) -> Result<PathBuf> {
        self.fresh_folder(STAGING)
    }

    /// An empty hidden folder for the ranks' shards. It is named for this process, so that a rank of a
    /// killed run that is still writing cannot reach it.
    pub(crate) fn stage_shards(&self) -> Result<PathBuf> {
        self.delete(SHARDS)?;
        self.fresh_folder(&format!("{SHARDS}/{}", std::process::id()))
    }

    /// Frees the space that a failed write took.
    pub(super) fn abandon(&self) {
        let _ = (self.delete(STAGING), self.delete(SHARDS));
    }

    /// Gives the staged checkpoint its names. The files are written once and shared by hard links.
    pub(super) fn publish(&self, record: &Record) -> Result<()> {
        for name in &record.names {
            self.link(&self.path(STAGING), name)?;
        }
        if record.run.is_some() {
            self.delete(SHARDS)?;
        }
        if record.is_exact {
            File::create(&self.marker).map_err(Error::io("write", &self.marker))?;
        }
        self.delete(STAGING)?;
        record.supersedes.iter().try_for_each(|name| self.remove(name))
    }

    /// Finishes a publication that a kill cut short, and says whether `last` is this very checkpoint.
    pub(crate) fn repair(&self, checkpoint: &Checkpoint) -> Result<bool> {
        let Record { sequence, names, supersedes, .. } = &checkpoint.record;
        let is_older = |name: &&String| self.glance(name).is_none_or(|glance| glance.sequence < *sequence);
        names.iter().chain(supersedes).try_for_each(|name| check_name(name))?;
        // Replacing `last` retires the old one to `previous`, which must not be the source.
        if checkpoint.path == self.path(PREVIOUS) {
            return Ok(false);
        }
        let mut is_last = checkpoint.path == self.path(LAST);
        for name in names.iter().filter(is_older) {
            self.link(&checkpoint.path, name)?;
            is_last |= name == LAST;
        }
        supersedes.iter().filter(is_older).try_for_each(|name| self.remove(name))?;
        Ok(is_last)
    }

    pub(super) fn remove(&self, name: &str) -> Result<()> {
        self.delete(TRASH)?;
        self.rename_if_present(name, TRASH)?;
        self.delete(TRASH)
    }

    fn link(&self, source: &Path, name: &str) -> Result<()> {
        let linking = self.fresh_folder(LINKING)?;
        let entries = fs::read_dir(source).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
        let files = entries.map_err(Error::io("read", source))?.into_iter().map(|entry| entry.file_name());
        for file in
            files.filter(|file| file.to_str().is_some_and(|file| file == MANIFEST_FILE || may_list(file)))
        {
            let (from, to) = (source.join(&file), linking.join(&file));
            let copy = |_| fs::copy(&from, &to).and_then(|_| File::open(&to)?.sync_all());
            fs::hard_link(&from, &to).or_else(copy).map_err(Error::io("write", &to))?;
        }
        sync_folder(&linking)?;
        // Nothing is removed until the new checkpoint has its name.
        self.delete(RETIRING)?;
        if exchange(&linking, &self.path(name)) {
            self.rename_if_present(LINKING, RETIRING)?;
        } else {
            self.rename_if_present(name, RETIRING)?;
            self.rename_if_present(LINKING, name)?;
        }
        sync_folder(&self.dir)?;
        if name == LAST && self.path(RETIRING).exists() {
            self.remove(PREVIOUS)?;
            self.rename_if_present(RETIRING, PREVIOUS)?;
        }
        self.delete(RETIRING)
    }

    fn fresh_folder(&self, name: &str) -> Result<PathBuf> {
        self.delete(name)?;
        let path = self.path(name);
        fs::create_dir_all(&path).map_err(Error::io("create", &path))?;
        Ok(path)
    }

    fn delete(&self, name: &str) -> Result<()> {
        let path = self.path(name);
        unless_absent(fs::remove_dir_all(&path)).map_err(Error::io("remove", &path))
    }

    fn rename_if_present(&self, from: &str, to: &str) -> Result<()> {
        let to = self.path(to);
        unless_absent(fs::rename(self.path(from), &to)).map_err(Error::io("write", &to))
    }
}

fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}

/// Swaps two folders in one step, where the file system can. NFS cannot, and there a name is absent
/// for the moment between two renames.
fn exchange(a: &Path, b: &Path) -> bool {
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE).is_ok()
    }
    #[cfg(not(any(target_os = "linux", target_os = "macos")))]
    false
}

fn sync_folder(dir: &Path) -> Result<()> {
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(Error::io("sync", dir))
}
