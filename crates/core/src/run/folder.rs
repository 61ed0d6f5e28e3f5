//! The run folder: choosing it, holding it, and the two files that describe the run.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::checkpoint::Store;
use crate::error::{Error, Result, refuse};
use crate::internal::WholeFile;
use crate::progress::StopReason;

const CONFIG_FILE: &str = "config.toml";
const SUMMARY_FILE: &str = "summary.json";
const LOCK_FILE: &str = ".lock";

/// A folder that this run alone may write to. The lock dies with the process, however that ends.
pub(crate) struct RunFolder {
    pub(super) dir: PathBuf,
    lock: File,
    is_new: bool,
}

/// `summary.json`. JSON has no NaN, so such a metric is `null`.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub(super) status: serde_json::Value,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reason: Option<String>,
    pub(super) global_step: u64,
    pub(super) epoch: u64,
    pub(super) metrics: BTreeMap<String, Option<f64>>,
}

impl RunFolder {
    pub(super) fn claim(dir: &Path) -> Result<Self> {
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
    pub(crate) fn latest_fit(root: &Path) -> Option<PathBuf> {
        versions(root).filter(|(_, dir)| dir.join(CONFIG_FILE).exists()).max().map(|(_, dir)| dir)
    }

    /// Whether a rank other than 0 sees the folder that rank 0 holds.
    pub(super) fn is_visible(dir: &Path) -> bool {
        dir.join(LOCK_FILE).exists()
    }

    fn lock(dir: &Path, is_new: bool) -> Result<Self> {
        let path = dir.join(LOCK_FILE);
        let lock =
            File::options().create(true).append(true).open(&path).map_err(Error::io("write", &path))?;
        match lock.try_lock() {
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
        Ok(Self { dir: dir.to_owned(), lock, is_new })
    }

    /// A configuration alone is no run, and neither is an evaluation of untrained weights alone.
    pub(super) fn holds_a_run(&self) -> bool {
        let has = |file| self.dir.join(file).exists();
        let is_only_evaluated =
            !has(CONFIG_FILE) && self.read_summary().is_some_and(|summary| summary.global_step == 0);
        self.store().dir().exists() || ((has(SUMMARY_FILE) || has("metrics.csv")) && !is_only_evaluated)
    }

    pub(super) fn holds_a_finished_run(&self) -> bool {
        self.read_summary().is_some_and(|summary| summary.status == "completed" && summary.global_step > 0)
    }

    /// Such a run has steps left, since no limit or callback stopped it.
    pub(super) fn was_finished_by_the_caller(&self) -> bool {
        let reason = self.read_summary().and_then(|summary| summary.reason);
        reason == Some(StopReason::by_the_caller().to_string())
    }

    pub(super) fn contains(&self, path: &Path) -> bool {
        matches!((path.canonicalize(), self.dir.canonicalize()), (Ok(path), Ok(dir)) if path.starts_with(&dir))
    }

    pub(super) fn store(&self) -> Store {
        Store::of_run(&self.dir)
    }

    pub(super) fn read_config(&self) -> Option<toml::Table> {
        fs::read_to_string(self.dir.join(CONFIG_FILE)).ok()?.parse().ok()
    }

    pub(super) fn write_config(&self, text: &str) -> Result<()> {
        self.replace(CONFIG_FILE, text)
    }

    pub(super) fn read_summary(&self) -> Option<Summary> {
        serde_json::from_slice(&fs::read(self.dir.join(SUMMARY_FILE)).ok()?).ok()
    }

    pub(super) fn write_summary(&self, summary: &Summary) -> Result<()> {
        self.replace(
            SUMMARY_FILE,
            &(serde_json::to_string_pretty(summary).expect("a summary is plain JSON") + "\n"),
        )
    }

    fn replace(&self, name: &str, text: &str) -> Result<()> {
        WholeFile::replace(&self.dir.join(name), text.as_bytes())
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        // A run that was refused before it wrote anything leaves nothing.
        if self.is_new && fs::read_dir(&self.dir).is_ok_and(|entries| entries.count() == 1) {
            let _ = fs::remove_file(self.dir.join(LOCK_FILE)).and_then(|()| fs::remove_dir(&self.dir));
        }
        // Closing is not enough: another thread's child holds the descriptor between fork and exec.
        let _ = self.lock.unlock();
    }
}

fn versions(root: &Path) -> impl Iterator<Item = (u32, PathBuf)> {
    fs::read_dir(root).into_iter().flatten().flatten().filter_map(|entry| {
        Some((entry.file_name().to_str()?.strip_prefix("version_")?.parse().ok()?, entry.path()))
    })
}
