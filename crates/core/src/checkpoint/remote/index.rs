//! `checkpoints/index.json`, the one object of a run that decides which checkpoints exist and who may write.
//!
//! A bucket cannot rename. So each save goes to a folder of its own, and the index gives that its names.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::bucket::{Address, Version, if_found};
use crate::checkpoint::names::{LAST, MANIFEST_FILE, PREVIOUS};
use crate::error::{Error, Result};

pub(super) const INDEX_FILE: &str = "index.json";
const VERSION: u64 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Index {
    pub(super) version: u64,
    /// Counts the writes, so that no two have the same content.
    pub(super) revision: u64,
    pub(super) owner: Option<Owner>,
    /// Each name's folder, from `checkpoints` on.
    pub(super) checkpoints: BTreeMap<String, String>,
    pub(super) has_been_resumable: bool,
    /// The run and the step that this one goes on from, until it has inherited that run's best checkpoints.
    pub(super) source: Option<(PathBuf, u64)>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Owner {
    pub(super) id: String,
    /// It writes the index several times in so many milliseconds, for as long as it lives.
    pub(super) lease_ms: u64,
}

impl Index {
    pub(super) fn empty() -> Self {
        let (owner, checkpoints, source) = Default::default();
        Self { version: VERSION, revision: 0, owner, checkpoints, has_been_resumable: false, source }
    }

    /// `dir` is the run's `checkpoints`.
    pub(super) fn read(dir: &Address) -> Result<Option<(Self, Version)>> {
        let file = dir.join(INDEX_FILE);
        let Some((bytes, version)) = if_found(file.bucket.read(&file.key)).map_err(file.failed("read"))?
        else {
            return Ok(None);
        };
        let reason = match serde_json::from_slice::<Self>(&bytes) {
            Ok(index) if index.version == VERSION => return Ok(Some((index, version))),
            Ok(Self { version, .. }) => format!("it has version {version}; use a newer Fulmen"),
            Err(cause) => {
                format!("it is not the index of a run ({cause}); restore it, or choose another run_dir")
            }
        };
        Err(Error::checkpoint(&file.path(), reason))
    }

    /// For a run folder that was copied into the bucket, and so has a folder for each name.
    pub(super) fn of_folders<'a>(keys: impl Iterator<Item = &'a str>) -> Self {
        let names = keys.filter_map(|key| key.strip_suffix(MANIFEST_FILE)?.strip_suffix('/'));
        let names = names.filter(|name| !name.starts_with('.') && !name.contains('/'));
        Self { checkpoints: names.map(|name| (name.to_owned(), name.to_owned())).collect(), ..Self::empty() }
    }

    pub(super) fn give_name(&mut self, name: &str, folder: &str) {
        if let Some(replaced) =
            self.checkpoints.insert(name.to_owned(), folder.to_owned()).filter(|_| name == LAST)
        {
            self.checkpoints.insert(PREVIOUS.to_owned(), replaced);
        }
    }

    /// Whether the object at `key`, from `checkpoints` on, belongs to a checkpoint that has a name.
    pub(super) fn needs(&self, key: &str) -> bool {
        key.rsplit_once('/').is_some_and(|(folder, _)| self.checkpoints.values().any(|own| own == folder))
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).expect("an index is plain JSON")
    }
}
