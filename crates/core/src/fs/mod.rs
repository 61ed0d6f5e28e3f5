//! File operations that several modules need.

mod address;
mod platform;
mod whole_file;

use std::path::Path;
use std::{fs, io};

pub(crate) use address::{SCHEMES, split_address};
pub use address::{is_address, require_local};
pub(crate) use platform::{file_id, is_read_only, path_from_bytes};
pub use platform::{is_link, is_pipe, leads_to, open_any};
pub use whole_file::WholeFile;

/// Only a regular file has a size: opening a pipe could block for good.
pub(crate) fn file_size(path: &Path) -> io::Result<u64> {
    let metadata = fs::metadata(path)?;
    metadata.is_file().then_some(metadata.len()).ok_or_else(|| io::Error::other("it is not a regular file"))
}
