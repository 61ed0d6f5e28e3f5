//! File operations whose errors name the path.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;

use anyhow::Result;

pub(crate) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> anyhow::Error {
    move |cause| fulmen_core::Error::Io { action, path: path.to_owned(), cause }.into()
}

pub(crate) fn open_if_present(path: &Path) -> Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some).map_err(cannot("read", path)),
    }
}

/// The next content of a file. Readers see the old content until `commit`, and all of the new after.
pub(crate) struct Replacement<'a> {
    path: &'a Path,
    draft: Box<Path>,
    out: BufWriter<File>,
}

impl<'a> Replacement<'a> {
    pub(crate) fn of(path: &'a Path) -> Result<Self> {
        // The name is fixed, so that the next attempt reuses what a kill leaves behind.
        let draft = path.with_added_extension("partial");
        let file = File::create(&draft).map_err(cannot("write", path))?;
        Ok(Self { path, draft: draft.into(), out: BufWriter::new(file) })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.out.write_all(bytes).map_err(cannot("write", self.path))
    }

    pub(crate) fn sync(&mut self) -> Result<()> {
        self.out.flush().and_then(|()| self.out.get_ref().sync_data()).map_err(cannot("write", self.path))
    }

    pub(crate) fn commit(mut self) -> Result<()> {
        self.out.flush().and_then(|()| fs::rename(&self.draft, self.path)).map_err(cannot("write", self.path))
    }
}

impl Drop for Replacement<'_> {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.draft);
    }
}

/// Replaces a small file atomically, without waiting for the disk.
pub(crate) fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let mut file = Replacement::of(path)?;
    file.write(content)?;
    file.commit()
}
