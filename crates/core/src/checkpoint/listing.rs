//! What a storage holds, judged by the records of its checkpoints.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::names::{BEST, LAST, RECORD_FILE};
use super::{Checkpoint, Storage};
use crate::error::Result;
use crate::requests::Label;
use crate::{Progress, codec};

/// The part of a record that is needed to choose and name checkpoints. It is read without checking its checksum.
#[derive(Deserialize)]
pub(crate) struct RecordHeader {
    pub(crate) sequence: u64,
    pub(super) names: Vec<String>,
    pub(super) supersedes: Vec<String>,
    pub(super) is_exact: bool,
    pub(crate) progress: Progress,
    pub(super) run: Option<RunHeader>,
    pub(super) ranks: Option<usize>,
    #[serde(default, with = "codec::exact")]
    labels: BTreeMap<String, Label>,
}

#[derive(Deserialize)]
pub(super) struct RunHeader {
    planned_steps: Option<u64>,
}

impl RecordHeader {
    pub(crate) fn read(storage: &dyn Storage, checkpoint: &Path) -> Option<Self> {
        serde_json::from_slice(&storage.read(&checkpoint.join(RECORD_FILE)).ok()?).ok()
    }

    pub(crate) fn planned_steps(&self) -> Option<u64> {
        self.run.as_ref()?.planned_steps
    }
}

/// Each checkpoint's name, with its header unless that cannot be read.
pub(super) fn headers(storage: &dyn Storage) -> Vec<(String, Option<RecordHeader>)> {
    storage
        .list()
        .into_iter()
        .map(|name| (name.clone(), RecordHeader::read(storage, &storage.path(&name))))
        .collect()
}

pub(super) fn next_sequence(storage: &dyn Storage) -> u64 {
    let headers = headers(storage).into_iter().filter_map(|(_, header)| header);
    headers.map(|header| header.sequence.saturating_add(1)).max().unwrap_or(0)
}

/// The header of what [`newest`] finds, unless that is damaged.
pub(crate) fn newest_header(storage: &dyn Storage) -> Option<RecordHeader> {
    let headers = headers(storage).into_iter().filter_map(|(_, header)| header);
    headers.filter(|header| header.is_exact).max_by_key(|header| header.sequence)
}

/// The newest undamaged checkpoint that resumes exactly. It fails if there are only damaged ones.
pub(crate) fn newest(storage: &dyn Storage) -> Result<Option<Checkpoint>> {
    let mut candidates = headers(storage);
    candidates.retain(|(_, header)| header.as_ref().is_none_or(|header| header.is_exact));
    // A checkpoint whose header cannot be read may have been the newest, so it is tried first and reported.
    candidates.sort_by_key(|(name, header)| {
        (Reverse(header.as_ref().map_or(u64::MAX, |header| header.sequence)), name != LAST, name.clone())
    });
    let mut errors = Vec::new();
    for (name, _) in candidates {
        match Checkpoint::read(storage, &storage.path(&name)) {
            Ok(checkpoint) => {
                for error in errors {
                    tracing::warn!("{error}; falling back to {}", checkpoint.path.display());
                }
                return Ok(Some(checkpoint));
            }
            Err(error) => errors.push(error),
        }
    }
    errors.into_iter().next().map_or(Ok(None), Err)
}

/// The label of each checkpoint that has one, with its name and its step.
pub(crate) fn labels(storage: &dyn Storage) -> Vec<(String, u64, Label)> {
    let labelled = |(name, header): (String, Option<RecordHeader>)| {
        let RecordHeader { progress, mut labels, .. } = header?;
        labels.remove(&name).map(|label| (name, progress.global_step, label))
    };
    headers(storage).into_iter().filter_map(labelled).collect()
}

/// The names of the best checkpoints that the run had by `step`.
pub(crate) fn best_by(storage: &dyn Storage, step: u64) -> Vec<String> {
    let is_best =
        |name: &str| name.strip_prefix(BEST).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'));
    let is_earlier = |header: &RecordHeader| header.progress.global_step <= step;
    let found = headers(storage).into_iter();
    found
        .filter(|(name, header)| is_best(name) && header.as_ref().is_some_and(is_earlier))
        .map(|(name, _)| name)
        .collect()
}
