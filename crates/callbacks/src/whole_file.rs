//! A file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use fulmen_core::Error;
use tempfile::NamedTempFile;

use crate::error::refuse;

/// It is written under a hidden name beside its own. Dropping it unfinished leaves nothing.
pub(crate) struct WholeFile {
    path: PathBuf,
    partial: BufWriter<NamedTempFile>,
}

impl WholeFile {
    pub(crate) fn create(path: &Path) -> Result<Self, Error> {
        // The rename would replace a link, and not the file that it points to.
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let (Some(folder), true) = (target.parent(), target.is_file() || !target.exists()) else {
            refuse!("{path:?} is not a regular file; give the path of a file to write");
        };
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        // Opened by hand, because a temporary file would be readable by its owner alone.
        let open = |partial: &Path| File::create_new(partial);
        let partial = fs::create_dir_all(folder)
            .and_then(|()| tempfile::Builder::new().prefix(".").suffix(".partial").make_in(folder, open))
            .map_err(cannot_write(path))?;
        Ok(Self { path: target, partial: BufWriter::new(partial) })
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.partial.write_all(bytes).map_err(cannot_write(&self.path))
    }

    pub(crate) fn finish(self) -> Result<(), Error> {
        let publish = || {
            let partial = self.partial.into_inner()?;
            partial.as_file().sync_all()?;
            partial.persist(&self.path)?;
            Ok(())
        };
        publish().map_err(cannot_write(&self.path))
    }
}

fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { action: "write", path: path.to_owned(), cause }
}
