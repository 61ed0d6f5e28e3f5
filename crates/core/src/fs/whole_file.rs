//! A file that appears whole or not at all.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, refuse};

/// The next content of a file, under a hidden name beside it. Readers see the old content until
/// [`commit`](Self::commit), and dropping it before that leaves nothing.
pub struct WholeFile {
    path: PathBuf,
    draft: PathBuf,
    out: BufWriter<File>,
}

impl WholeFile {
    /// At a path that a user gave, which several ranks may be writing at once.
    pub fn create(path: &Path) -> Result<Self> {
        // The rename would replace a link, and not the file that it points to.
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let (Some(folder), true) = (target.parent(), target.is_file() || !target.exists()) else {
            refuse!("{path:?} is not a regular file; give the path of a file to write");
        };
        fs::create_dir_all(folder).map_err(Error::io("write", path))?;
        // Random, because ranks in containers have equal process ids.
        let draft = format!(".{:016x}.partial", RandomState::new().hash_one(()));
        Self::open(&target, target.with_file_name(draft))
    }

    /// In a run folder, where a file has one writer. The next attempt reuses a draft that a kill leaves.
    pub fn in_run_folder(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Self::open(path, path.with_file_name(format!(".{name}.partial")))
    }

    /// Replaces a small file in a run folder, without waiting for the disk.
    pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
        let mut file = Self::in_run_folder(path)?;
        file.write(content)?;
        file.commit_unsynced()
    }

    fn open(path: &Path, draft: PathBuf) -> Result<Self> {
        let out = BufWriter::new(File::create(&draft).map_err(Error::io("write", path))?);
        Ok(Self { path: path.to_owned(), draft, out })
    }

    /// Appends `bytes`.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_with(|out| out.write_all(bytes))
    }

    pub(crate) fn write_with(
        &mut self,
        fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> Result<()> {
        fill(&mut self.out).map_err(Error::io("write", &self.path))
    }

    /// Waits for the disk, and gives the file its name.
    pub fn commit(mut self) -> Result<()> {
        self.write_with(|out| out.flush().and_then(|()| out.get_ref().sync_data()))?;
        self.commit_unsynced()
    }

    /// Gives the file its name. It then survives a kill, but perhaps not a power cut.
    pub fn commit_unsynced(mut self) -> Result<()> {
        self.write_with(Write::flush)?;
        fs::rename(&self.draft, &self.path).map_err(Error::io("write", &self.path))
    }
}

impl Drop for WholeFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.draft);
    }
}
