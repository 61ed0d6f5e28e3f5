//! Finds the parts of a run folder.

use std::path::{Path, PathBuf};

use crate::bucket::{Address, if_found, local_copy};
use crate::checkpoint::storage_of;
use crate::error::Result;
use crate::run::RunFolder;

/// Whether the run at `run` has saved anything.
pub fn has_checkpoints(run: &Path) -> Result<bool> {
    Ok(storage_of(run)?.is_used())
}

/// A local file with the configuration of the run at `run`, if it has one.
pub fn config_of_run(run: &Path) -> Result<Option<PathBuf>> {
    let Some(run) = Address::parse(run)? else {
        return Ok(Some(RunFolder::config_path(run)).filter(|path| path.is_file()));
    };
    for file in RunFolder::CONFIG_FILES.map(|name| run.join(name)) {
        if if_found(file.bucket.head(&file.key)).map_err(file.failed("read"))?.is_some() {
            return local_copy(&file.path()).map(Some);
        }
    }
    Ok(None)
}
