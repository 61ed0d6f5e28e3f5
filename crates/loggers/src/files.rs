//! File operations that the loggers share.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_core::internal::{WholeFile, is_link};

pub(crate) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> anyhow::Error {
    move |cause| fulmen_core::Error::Io { action, path: path.to_owned(), cause }.into()
}

pub(crate) fn open_if_present(path: &Path) -> Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some).map_err(cannot("read", path)),
    }
}

/// Cuts a file to `length`. A link, as `cp -al` makes, becomes a copy, so that the original stays whole.
pub(crate) fn truncate(path: &Path, length: u64) -> Result<()> {
    if !is_link(path).map_err(cannot("read", path))? && path.is_file() {
        let file = File::options().write(true).open(path);
        return file.and_then(|file| file.set_len(length)).map_err(cannot("write", path));
    }
    let mut kept = BufReader::new(File::open(path).map_err(cannot("read", path))?.take(length));
    let mut copy = WholeFile::in_run_folder(path)?;
    while let bytes @ [_, ..] = kept.fill_buf().map_err(cannot("read", path))? {
        copy.write(bytes)?;
        let count = bytes.len();
        kept.consume(count);
    }
    drop(kept);
    Ok(copy.commit()?)
}

/// The path that a logger may overwrite: `path`, or `NAME.1.EXTENSION` and so on if another program wrote
/// that file. `is_own` recognizes the logger's file by its first bytes.
pub(crate) fn own_path(path: &Path, is_own: impl Fn(&[u8]) -> bool) -> PathBuf {
    let is_free = |path: &Path| {
        let mut start = Vec::new();
        let mut read = || File::open(path)?.take(1024).read_to_end(&mut start);
        // A power cut can leave a logger's file empty.
        !path.exists() || (path.is_file() && read().is_ok() && (start.is_empty() || is_own(&start)))
    };
    let extension = path.extension().unwrap_or_default().display();
    let (mut found, mut number) = (path.to_owned(), 0);
    while !is_free(&found) {
        number += 1;
        found = path.with_extension(format!("{number}.{extension}"));
    }
    if number > 0 && !found.exists() {
        tracing::warn!("{} is not a logger's file, so the run writes {}", path.display(), found.display());
    }
    found
}
