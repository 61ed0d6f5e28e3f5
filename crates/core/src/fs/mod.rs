//! File operations that several modules need.

mod whole_file;

use std::fs;
use std::path::Path;

pub use whole_file::WholeFile;

/// Only a regular file has a size: opening a pipe could block for good.
pub(crate) fn file_size(path: &Path) -> Result<u64, String> {
    let metadata = fs::metadata(path).map_err(|cause| cause.to_string())?;
    metadata.is_file().then_some(metadata.len()).ok_or_else(|| "it is not a regular file".to_owned())
}
