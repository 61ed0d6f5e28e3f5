//! A file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile};

use crate::error::{Error, Result, refuse};

/// Replaces a file atomically, by writing a hidden draft beside it. Readers see the old content until
/// [`commit`](Self::commit), and a drop before that removes the draft.
pub struct WholeFile {
    path: PathBuf,
    draft: NamedTempFile<BufWriter<File>>,
}

impl WholeFile {
    /// At a path that a user gave, which several ranks may be writing at once.
    pub fn create(path: &Path) -> Result<Self> {
        super::require_local(path)?;
        // The rename would replace a link, and not the file that it points to.
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let (Some(folder), true) = (target.parent(), target.is_file() || !target.exists()) else {
            refuse!("{path:?} is not a regular file; give the path of a file to write");
        };
        fs::create_dir_all(folder).map_err(Error::io("write", path))?;
        // `Builder::tempfile_in` would make a file that only its owner can read.
        let create = |draft: &Path| File::create_new(draft).map(BufWriter::new);
        let draft = Builder::new().prefix(".").rand_bytes(16).suffix(".partial").make_in(folder, create);
        Ok(Self { draft: draft.map_err(Error::io("write", &target))?, path: target })
    }

    /// In a run folder, where a file has one writer. The draft's name is fixed, so that the next attempt
    /// overwrites a draft that a kill has left.
    pub fn in_run_folder(path: &Path) -> Result<Self> {
        let name = format!(".{}.partial", path.file_name().unwrap_or_default().display());
        let create = |draft: &Path| File::create(draft).map(BufWriter::new);
        let draft = Builder::new().prefix(&name).rand_bytes(0).make_in(path.with_file_name(""), create);
        Ok(Self { draft: draft.map_err(Error::io("write", path))?, path: path.to_owned() })
    }

    /// Replaces a small file in a run folder, without waiting for the disk.
    pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
        let mut file = Self::in_run_folder(path)?;
        file.write(content)?;
        file.commit_unsynced()
    }

    /// Appends `bytes`.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_with(|out| out.write_all(bytes))
    }

    pub(crate) fn write_with(
        &mut self,
        fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> Result<()> {
        fill(self.draft.as_file_mut()).map_err(Error::io("write", &self.path))
    }

    /// Waits for the disk, and gives the file its name.
    pub fn commit(mut self) -> Result<()> {
        self.write_with(|out| out.flush().and_then(|()| out.get_ref().sync_data()))?;
        self.commit_unsynced()
    }

    /// Gives the file its name. It then survives a kill, but perhaps not a power cut.
    pub fn commit_unsynced(mut self) -> Result<()> {
        self.write_with(Write::flush)?;
        // Not `persist`, which bypasses libc: the tests that kill a run before each rename would miss it.
        fs::rename(&self.draft, &self.path).map_err(Error::io("write", &self.path))
    }
}
