//! A run's `checkpoints` folder. Whatever has a name in it is whole: folders appear and vanish by rename.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::manifest::MANIFEST_FILE;
use super::{Checkpoint, Label, Lock, RECORD_FILE};
use crate::error::{Error, Result, refuse};
use crate::fs::file_size;
use crate::{Progress, codec};

/// The name of the checkpoint that a run leaves when it stops.
pub const LAST: &str = "last";
/// The name of the checkpoint with the best monitored score.
pub const BEST: &str = "best";
/// The `last` before the present one, kept in case that one is damaged.
pub(super) const PREVIOUS: &str = "previous";
pub(super) const STAGING: &str = ".staging";
const FOLDER: &str = "checkpoints";
/// Lies in the run folder, so that losing every checkpoint is not mistaken for never having had one.
const MARKER: &str = ".checkpointed";

#[derive(Clone)]
pub(crate) struct Store {
    dir: PathBuf,
    pub(super) marker: PathBuf,
    /// The run's, in a store that it writes to.
    lock: Option<Lock>,
}

/// As much of a record as choosing and naming a checkpoint need. No checksum has covered it.
#[derive(Deserialize)]
pub(crate) struct RecordHeader {
    pub(crate) sequence: u64,
    pub(super) names: Vec<String>,
    pub(super) supersedes: Vec<String>,
    pub(super) is_exact: bool,
    pub(crate) progress: Progress,
    pub(super) run: Option<RunHeader>,
    #[serde(default, with = "codec::exact")]
    labels: BTreeMap<String, Label>,
}

#[derive(Deserialize)]
pub(super) struct RunHeader {
    planned_steps: Option<u64>,
}

impl RecordHeader {
    pub(crate) fn at(checkpoint: &Path) -> Option<Self> {
        let path = checkpoint.join(RECORD_FILE);
        file_size(&path).ok()?;
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    pub(crate) fn planned_steps(&self) -> Option<u64> {
        self.run.as_ref()?.planned_steps
    }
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
        Self { dir: run_dir.join(FOLDER), marker: run_dir.join(MARKER), lock: None }
    }

    /// The folder of the run that `checkpoint` lies in.
    pub(crate) fn run_around(checkpoint: &Path) -> Option<PathBuf> {
        let run = |path: PathBuf| Some(path.parent().filter(|it| it.ends_with(FOLDER))?.parent()?.to_owned());
        // The path as it was given, too: resolving a linked `checkpoints` leads out of the run.
        checkpoint.canonicalize().ok().and_then(run).or_else(|| run(std::path::absolute(checkpoint).ok()?))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn holds(&self, checkpoint: &Path) -> bool {
        let folders = checkpoint.canonicalize().ok().zip(self.dir.canonicalize().ok());
        folders.is_some_and(|(checkpoint, own)| checkpoint.parent() == Some(&own))
    }

    pub(crate) fn with_lock(self, lock: Option<Lock>) -> Self {
        Self { lock, ..self }
    }

    pub(super) fn require_lock(&self) -> Result<()> {
        self.lock.iter().try_for_each(Lock::require_held)
    }

    /// Whatever is in it and not hidden, be it a checkpoint or not.
    pub(crate) fn names(&self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| !name.starts_with('.'))
    }

    /// Whether anything has been saved. The folder alone says nothing: it may be a link to scratch space.
    pub(crate) fn is_used(&self) -> bool {
        self.names().next().is_some()
            || self.marker.exists()
            || self.path(STAGING).join(MANIFEST_FILE).exists()
    }

    pub(super) fn listing(&self) -> Vec<(String, Option<RecordHeader>)> {
        let folders = self.names().filter(|name| self.path(name).is_dir());
        folders.map(|name| (name.clone(), RecordHeader::at(&self.path(&name)))).collect()
    }

    pub(crate) fn next_sequence(&self) -> u64 {
        let headers = self.listing().into_iter().filter_map(|(_, header)| header);
        headers.map(|header| header.sequence.saturating_add(1)).max().unwrap_or(0)
    }

    /// What [`newest`](Self::newest) finds, unless that is damaged.
    pub(crate) fn newest_header(&self) -> Option<RecordHeader> {
        let headers = self.listing().into_iter().filter_map(|(_, header)| header);
        headers.filter(|header| header.is_exact).max_by_key(|header| header.sequence)
    }

    /// The newest whole checkpoint that resumes exactly, or `None` if there never was one.
    pub(crate) fn newest(&self) -> Result<Option<Checkpoint>> {
        let mut candidates = self.listing();
        candidates.retain(|(_, header)| header.as_ref().is_none_or(|header| header.is_exact));
        // One that cannot even be glanced at may have been the newest, so its refusal is reported.
        candidates.sort_by_key(|(name, header)| {
            (Reverse(header.as_ref().map_or(u64::MAX, |header| header.sequence)), name != LAST, name.clone())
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

    /// The label of each checkpoint that has one, with its name and its step.
    pub(crate) fn labels(&self) -> Vec<(String, u64, Label)> {
        let labelled = |(name, header): (String, Option<RecordHeader>)| {
            let RecordHeader { progress, mut labels, .. } = header?;
            labels.remove(&name).map(|label| (name, progress.global_step, label))
        };
        self.listing().into_iter().filter_map(labelled).collect()
    }
}
