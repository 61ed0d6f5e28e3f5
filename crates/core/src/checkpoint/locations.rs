//! Chooses between a folder and a bucket, by the path.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::local::LocalStorage;
use super::names::FOLDER;
use super::remote::BucketStorage;
use super::storage::{RunStorage, Storage};
use crate::bucket::Address;
use crate::error::Result;
use crate::fs::is_address;

/// The checkpoints of the run at `run`, for reading.
pub(crate) fn storage_of(run: &Path) -> Result<Arc<dyn RunStorage>> {
    Ok(match Address::parse(run)? {
        Some(run) => Arc::new(BucketStorage::of_run(&run)?),
        None => Arc::new(LocalStorage::of_run(run)),
    })
}

/// The same for a rank that writes its shards, and does not hold the run.
pub(crate) fn storage_for_shards(run: &Path) -> Result<Arc<dyn Storage>> {
    Ok(match Address::parse(run)? {
        Some(run) => Arc::new(BucketStorage::for_shards(&run)),
        None => Arc::new(LocalStorage::of_run(run)),
    })
}

/// A storage that can read the checkpoint at `path`, and how it spells that path.
pub(crate) fn storage_around(path: &Path) -> Result<(Box<dyn Storage>, PathBuf)> {
    Ok(match Address::parse(path)? {
        Some(checkpoint) => (Box::new(BucketStorage::around(&checkpoint)?), checkpoint.path()),
        None => (Box::new(LocalStorage::of_run(path)), path.to_owned()),
    })
}

/// Where the checkpoint `name` of the run at `run` is or would be.
pub(crate) fn path_in_run(run: &Path, name: &str) -> PathBuf {
    run.join(FOLDER).join(name)
}

/// Whether there is a checkpoint at `path`. Nothing of it is checked.
pub fn checkpoint_exists(path: &Path) -> Result<bool> {
    match Address::parse(path)? {
        Some(checkpoint) => BucketStorage::around(&checkpoint)?.has(&checkpoint.path()),
        None => Ok(path.exists()),
    }
}

/// The run that `checkpoint` lies in.
pub fn run_around(checkpoint: &Path) -> Option<PathBuf> {
    let run = |path: PathBuf| Some(path.parent().filter(|it| it.ends_with(FOLDER))?.parent()?.to_owned());
    if is_address(checkpoint) {
        return run(checkpoint.to_owned());
    }
    // Also try the path as it was given, because resolving a linked `checkpoints` leads out of the run.
    checkpoint.canonicalize().ok().and_then(run).or_else(|| run(std::path::absolute(checkpoint).ok()?))
}
