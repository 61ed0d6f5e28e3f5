//! Finds the parts of a run folder.

use std::path::{Path, PathBuf};

use crate::checkpoint::LocalStorage;
use crate::run::RunFolder;

/// Whether the run in `dir` has saved anything.
pub fn has_checkpoints(dir: &Path) -> bool {
    LocalStorage::of_run(dir).is_used()
}

/// The file with the configuration of the run in `dir`.
pub fn config_of_run(dir: &Path) -> PathBuf {
    RunFolder::config_path(dir)
}

/// The folder of the run that `checkpoint` lies in.
pub fn run_around(checkpoint: &Path) -> Option<PathBuf> {
    LocalStorage::run_around(checkpoint)
}
