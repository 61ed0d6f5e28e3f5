//! The run folder: choosing it, holding it, and the two files that describe the run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::bucket::Address;
use crate::checkpoint::{Claim, LocalStorage, Lock, RunStorage, Storage};
use crate::context::FolderPaths;
use crate::error::{Error, Result, refuse};
use crate::fs::{WholeFile, is_read_only};
use crate::options::Options;
use crate::progress::StopReason;

const CONFIG_FILE: &str = "config.toml";
const RESOLVED_CONFIG_FILE: &str = "config.resolved.toml";
const SUMMARY_FILE: &str = "summary.json";

/// A folder that this run alone may write to.
pub(crate) struct RunFolder {
    /// For a run in a bucket, the local copy of its files.
    pub(super) dir: PathBuf,
    pub(super) address: PathBuf,
    lock: Lock,
    storage_lock: Option<Lock>,
    is_new: bool,
    claim: Option<Claim>,
}

/// `summary.json`. JSON has no NaN, so such a metric is `null`.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub(super) status: serde_json::Value,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reason: Option<String>,
    pub(super) global_step: u64,
    pub(super) epoch: u64,
    /// The step that the validation scores are from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) validated_at: Option<u64>,
    pub(super) metrics: BTreeMap<String, Option<f64>>,
}

impl Summary {
    fn of(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(SUMMARY_FILE)).ok()?).ok()
    }

    /// Whether only an evaluation wrote it. A `fit` that has ended gives a reason.
    fn is_from_evaluation_only(&self) -> bool {
        self.global_step == 0 && self.status == "completed" && self.reason.is_none()
    }
}

/// Whether the run failed by its first step and saved nothing, as after a mistake in its command.
fn was_rejected(dir: &Path, storage: &dyn RunStorage) -> bool {
    Summary::of(dir).is_some_and(|summary| summary.status == "failed" && summary.global_step <= 1)
        && !storage.is_used()
}

impl RunFolder {
    pub(super) fn claim(dir: &Path) -> Result<Self> {
        if let Some(address) = Address::parse(dir)? {
            let (path, claim) = (address.path(), Claim::new(address)?);
            let mut folder = Self::lock(claim.local_dir(), false)?;
            (folder.address, folder.claim) = (path, Some(claim));
            return Ok(folder);
        }
        let is_new = !dir.exists();
        fs::create_dir_all(dir).map_err(Error::io("create the run folder", dir))?;
        Self::lock(dir, is_new)
    }

    /// Claims the next `version_N` under `root`.
    pub(super) fn claim_next(root: &Path) -> Result<Self> {
        fs::create_dir_all(root).map_err(Error::io("create", root))?;
        let mut number = versions(root).map(|(number, _)| u64::from(number) + 1).max().unwrap_or(0);
        loop {
            let dir = root.join(format!("version_{number}"));
            match fs::create_dir(&dir) {
                Ok(()) => return Self::lock(&dir, true),
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => number += 1,
                Err(cause) => return Err(Error::io("create the run folder", &dir)(cause)),
            }
        }
    }

    /// The highest `version_N` under `root` in which a `fit` has run.
    fn latest_fit(root: &Path) -> Option<PathBuf> {
        let has_fit =
            |dir: &Path| Self::config_path(dir).exists() && !was_rejected(dir, &LocalStorage::of_run(dir));
        versions(root).filter(|(_, dir)| has_fit(dir)).max().map(|(_, dir)| dir)
    }

    /// In order of preference.
    pub(crate) const CONFIG_FILES: [&str; 2] = [RESOLVED_CONFIG_FILE, CONFIG_FILE];

    pub(crate) fn config_path(dir: &Path) -> PathBuf {
        Some(dir.join(RESOLVED_CONFIG_FILE))
            .filter(|path| path.exists())
            .unwrap_or_else(|| dir.join(CONFIG_FILE))
    }

    pub(super) fn is_read_only(dir: &Path) -> bool {
        is_read_only(dir)
    }

    fn lock(dir: &Path, is_new: bool) -> Result<Self> {
        let (storage, summary) = (LocalStorage::of_run(dir), dir.join(SUMMARY_FILE));
        if fs::metadata(&summary).is_ok_and(|file| file.len() > 0)
            && Summary::of(dir).is_none()
            && !storage.is_used()
        {
            refuse!(
                "{} is not a run's summary, and a run would replace it; choose another run_dir",
                summary.display()
            );
        }
        let (dir, address, lock) = (dir.to_owned(), dir.to_owned(), Lock::acquire(dir)?);
        let mut folder = Self { dir, address, lock, storage_lock: None, is_new, claim: None };
        // The folders of two runs may link to the same place.
        if storage.dir().is_symlink() {
            folder.storage_lock = Some(Lock::acquire(&storage.dir())?);
        }
        folder.local_storage().recover()?;
        Ok(folder)
    }

    /// A folder with only a configuration, or only an evaluation of untrained weights, does not hold a run.
    pub(super) fn holds_a_run(&self) -> bool {
        let is_empty_run = was_rejected(&self.dir, self.storage().as_ref())
            || self.read_summary().is_some_and(|it| it.is_from_evaluation_only());
        let has = |file| self.dir.join(file).exists();
        self.storage().is_used() || ((has(SUMMARY_FILE) || has("metrics.csv")) && !is_empty_run)
    }

    pub(super) fn holds_a_finished_run(&self) -> bool {
        self.read_summary().is_some_and(|summary| summary.status == "completed" && summary.global_step > 0)
    }

    /// Whether `Fit::finish` ended the run. It then has steps left, since no limit or callback stopped it.
    pub(super) fn was_finished_by_the_caller(&self) -> bool {
        let reason = self.read_summary().and_then(|summary| summary.reason);
        reason == Some(StopReason::by_the_caller().to_string())
    }

    pub(super) fn contains(&self, path: &Path) -> bool {
        let is_in = |dir: &Path| matches!((path.canonicalize(), dir.canonicalize()), (Ok(path), Ok(dir)) if path.starts_with(&dir));
        is_in(&self.dir)
            || is_in(&self.storage().dir())
            || (self.claim.is_some() && path.starts_with(&self.address))
    }

    pub(super) fn paths(&self) -> FolderPaths {
        FolderPaths { address: self.address.clone(), local: self.dir.clone() }
    }

    /// Fails if the folder was removed, or a bucket's run was taken over or is out of reach.
    pub(super) fn require_held(&self) -> Result<()> {
        self.claim.iter().try_for_each(Claim::require_held).and_then(|()| self.lock.require_held())
    }

    pub(super) fn require_working_saves(&self) -> Result<()> {
        if self.claim.is_some() { Ok(()) } else { self.local_storage().require_renames() }
    }

    /// Ends the run's use of it. For a run in a bucket that uploads what has changed.
    pub(super) fn release(self) -> Result<()> {
        self.claim.iter().try_for_each(Claim::upload_files)
    }

    pub(super) fn storage(&self) -> Arc<dyn RunStorage> {
        match &self.claim {
            Some(claim) => Arc::new(claim.storage()),
            None => Arc::new(self.local_storage()),
        }
    }

    fn local_storage(&self) -> LocalStorage {
        LocalStorage::of_run(&self.dir).with_lock(Some(self.lock.clone()))
    }

    /// Writes `config.toml`, or beside one that the user wrote, `config.resolved.toml`.
    pub(super) fn write_config(&self, text: &str) -> Result<()> {
        let path = Self::config_path(&self.dir);
        let was_written_by_a_run = || {
            let (text, has_run) =
                (fs::read_to_string(&path).ok()?, !self.read_summary()?.is_from_evaluation_only());
            let table: toml::Table = text.parse().ok()?;
            let says_where = table.contains_key("run_dir") || table.contains_key("resume");
            Some(has_run && !says_where && !path.is_symlink() && table.to_string() == text)
        };
        let is_free = path.ends_with(CONFIG_FILE) && (!path.exists() || was_written_by_a_run() == Some(true));
        self.replace(if is_free { CONFIG_FILE } else { RESOLVED_CONFIG_FILE }, text)
    }

    pub(super) fn read_summary(&self) -> Option<Summary> {
        Summary::of(&self.dir)
    }

    pub(super) fn write_summary(&self, summary: &Summary) -> Result<()> {
        self.replace(
            SUMMARY_FILE,
            &(serde_json::to_string_pretty(summary).expect("a summary is plain JSON") + "\n"),
        )
    }

    fn replace(&self, name: &str, text: &str) -> Result<()> {
        self.lock.require_held()?;
        WholeFile::replace(&self.dir.join(name), text.as_bytes())
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        // A run that was refused before it wrote anything leaves nothing.
        if self.is_new
            && self.lock.require_held().is_ok()
            && fs::read_dir(&self.dir).is_ok_and(|entries| entries.count() == 1)
        {
            let _ = fs::remove_file(Lock::path(&self.dir)).and_then(|()| fs::remove_dir(&self.dir));
        }
        self.storage_lock.iter().chain([&self.lock]).for_each(Lock::release);
    }
}

impl Options {
    /// The folder that `resume = "auto"` continues: `run_dir`, or else the newest `fit` under
    /// `default_root_dir`.
    #[doc(hidden)]
    pub fn existing_run_dir(&self) -> Option<PathBuf> {
        self.run_dir.clone().or_else(|| RunFolder::latest_fit(&self.default_root_dir))
    }
}

fn versions(root: &Path) -> impl Iterator<Item = (u32, PathBuf)> {
    fs::read_dir(root).into_iter().flatten().flatten().filter_map(|entry| {
        Some((entry.file_name().to_str()?.strip_prefix("version_")?.parse().ok()?, entry.path()))
    })
}
