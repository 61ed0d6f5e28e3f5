//! How the loggers read their services' environment variables.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether `dir` is the first folder that was passed with `first`. A run id from the environment applies
/// only to that one, so that the runs of a sweep stay apart.
pub(crate) fn is_first_folder(first: &OnceLock<PathBuf>, dir: &Path) -> bool {
    let dir = dir.canonicalize().unwrap_or_else(|_| dir.to_owned());
    *first.get_or_init(|| dir.clone()) == dir
}
