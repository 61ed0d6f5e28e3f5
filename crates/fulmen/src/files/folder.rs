//! The data files under a folder.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fulmen_core::internal::is_address;
use walkdir::WalkDir;

/// What systems and data tools leave beside the data, such as `.DS_Store`, `__MACOSX` and `_SUCCESS`.
pub(super) fn is_clutter(name: &OsStr) -> bool {
    const NAMES: [&str; 5] = ["__MACOSX", "_SUCCESS", "_temporary", "Thumbs.db", "desktop.ini"];
    name.as_encoded_bytes().starts_with(b".") || NAMES.iter().any(|clutter| name == *clutter)
}

pub(super) fn require_local(path: &Path) -> Result<()> {
    ensure!(
        !is_address(path),
        "data is not read from a bucket; download it, as in `prepare_data`, or mount the bucket"
    );
    Ok(())
}

/// The files at any depth whose names end in one of `endings`, by name. It warns of the others.
pub(super) fn files_in(folder: &Path, endings: &[&str]) -> Result<Vec<PathBuf>> {
    let (mut files, mut others) = (Vec::new(), Vec::new());
    let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| !is_clutter(entry.file_name())) {
        let entry = entry.map_err(|error| anyhow::anyhow!("cannot list it: {error}"))?;
        if !entry.file_type().is_dir() {
            let name = entry.file_name().to_string_lossy().to_lowercase();
            let is_data = entry.file_type().is_file() && endings.iter().any(|ending| name.ends_with(ending));
            if is_data { &mut files } else { &mut others }.push(entry.into_path());
        }
    }
    let endings = endings.join(", ");
    ensure!(!files.is_empty(), "it has no file that ends in {endings}");
    if let Some(first) = others.first() {
        tracing::warn!(
            "leaving out {} file(s), such as {}, that do not end in {endings}",
            others.len(),
            first.display()
        );
    }
    Ok(files)
}
