//! File operations that several modules need.

mod address;
mod whole_file;

use std::path::Path;
use std::{fs, io};

pub(crate) use address::{SCHEMES, split_address};
pub use address::{is_address, require_local};
pub use whole_file::WholeFile;

/// Only a regular file has a size: opening a pipe could block for good.
pub(crate) fn file_size(path: &Path) -> io::Result<u64> {
    let metadata = fs::metadata(path)?;
    metadata.is_file().then_some(metadata.len()).ok_or_else(|| io::Error::other("it is not a regular file"))
}
