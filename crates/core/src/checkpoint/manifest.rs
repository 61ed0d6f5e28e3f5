//! `manifest.json`: the format's version, and the size and checksum of every other file.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Cursor, Read, Seek, Write};
use std::path::{Path, PathBuf};

use burn::store::burn_pack;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::names::{MANIFEST_FILE, REQUIRED_FILES, is_data_file, shard_of};
use super::storage::{Reader, Storage};
use crate::error::{Error, Result};
use crate::weights::safetensors;

const FORMAT: &str = "fulmen-checkpoint";
const NEWEST_VERSION: u64 = 3;
const LARGEST_MANIFEST: u64 = 1 << 20;

/// The part that every version of the format has.
#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    #[serde(flatten)]
    header: Header,
    files: BTreeMap<String, FileInfo>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FileInfo {
    bytes: u64,
    sha256: String,
}

impl Manifest {
    pub(super) fn new(version: u64) -> Self {
        Self { header: Header { format: FORMAT.to_owned(), version }, files: BTreeMap::new() }
    }

    pub(super) fn version(&self) -> u64 {
        self.header.version
    }

    pub(super) fn list(&mut self, name: &str, info: FileInfo) {
        self.files.insert(name.to_owned(), info);
    }

    pub(super) fn write(self, storage: &dyn Storage, dir: &Path) -> Result<()> {
        write_file(storage, &dir.join(MANIFEST_FILE), |out| Ok(serde_json::to_writer_pretty(out, &self)?))
            .map(drop)
    }
}

/// Puts a file, and gives its size and checksum.
pub(super) fn write_file(
    storage: &dyn Storage,
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<FileInfo> {
    let mut info = None;
    let fill_and_hash = |out: &mut dyn Write| {
        let mut out = Hashing::new(out);
        fill(&mut out).map(|()| info = Some(out.finish().1))
    };
    storage.put(path, Box::new(fill_and_hash))?;
    Ok(info.expect("the storage has filled the file"))
}

/// A checkpoint's files. They stay open, so that they can still be read if the run replaces the checkpoint, and are
/// not held in memory, because together they may not fit.
pub(super) type Files = BTreeMap<String, OpenFile>;

/// The format's version, and the files, whose checksums are yet to be [checked](OpenFile::verify).
///
/// The manifest is not trusted: its sizes never size an allocation, and its names never lead out of the folder.
pub(super) fn open_listed(storage: &dyn Storage, dir: &Path) -> Result<(u64, Files)> {
    let path = dir.join(MANIFEST_FILE);
    let manifest = read_manifest(storage, &path).map_err(|reason| Error::checkpoint(&path, reason))?;
    let open = |(name, info): (String, FileInfo)| Ok((name.clone(), info.open(storage, dir.join(&name))?));
    Ok((manifest.header.version, manifest.files.into_iter().map(open).collect::<Result<_>>()?))
}

/// Copies a checkpoint into a staged folder, with its manifest last.
pub(super) fn copy_checkpoint(from: (&dyn Storage, &Path), to: (&dyn Storage, &Path)) -> Result<()> {
    let path = from.1.join(MANIFEST_FILE);
    let manifest = read_manifest(from.0, &path).map_err(|reason| Error::checkpoint(&path, reason))?;
    for name in manifest.files.keys().map(String::as_str).chain([MANIFEST_FILE]) {
        let (mut file, _) = from.0.get(&from.1.join(name)).map_err(Error::io("read", &from.1.join(name)))?;
        to.0.put(&to.1.join(name), Box::new(|out| io::copy(&mut file, out).map(drop)))?;
    }
    Ok(())
}

fn read_manifest(storage: &dyn Storage, path: &Path) -> Result<Manifest, String> {
    let (mut file, size) = storage.get(path).map_err(|cause| cause.to_string())?;
    if size > LARGEST_MANIFEST {
        return Err(format!("it has {size} bytes, and a manifest has at most {LARGEST_MANIFEST}"));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(|cause| cause.to_string())?;
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
    let malformed = |cause| format!("it is not a whole manifest ({cause})");
    match serde_json::from_slice(bytes).map_err(malformed)? {
        Header { format, .. } if format != FORMAT => {
            return Err(format!("its format is {format:?}, not {FORMAT:?}"));
        }
        Header { version: 1..=NEWEST_VERSION, .. } => {}
        Header { version, .. } => {
            return Err(format!(
                "it has format version {version}, and this Fulmen reads up to {NEWEST_VERSION}; use a newer Fulmen"
            ));
        }
    }
    let manifest: Manifest = serde_json::from_slice(bytes).map_err(malformed)?;
    if let Some(stray) = manifest.files.keys().find(|name| !is_data_file(name)) {
        return Err(format!("it lists {stray:?}, which is not a file of a checkpoint"));
    }
    match REQUIRED_FILES.iter().find(|name| !manifest.files.contains_key(**name)) {
        Some(missing) => Err(format!("it does not list {missing}")),
        None => Ok(manifest),
    }
}

/// An open file that has its listed size.
pub(super) struct OpenFile {
    path: PathBuf,
    file: Box<dyn Reader>,
    info: FileInfo,
}

impl FileInfo {
    fn open(self, storage: &dyn Storage, path: PathBuf) -> Result<OpenFile> {
        let refused = |reason: String| refusal(&path, &reason);
        let (file, size) = storage.get(&path).map_err(|cause| refused(cause.to_string()))?;
        if size != self.bytes {
            return Err(refused(format!(
                "it has {size} bytes and the manifest says {}; one was truncated or altered",
                self.bytes
            )));
        }
        Ok(OpenFile { path, file, info: self })
    }
}

impl OpenFile {
    /// Bytes that another rank has verified.
    pub(super) fn received(path: PathBuf, bytes: Vec<u8>) -> Self {
        let info = FileInfo { bytes: bytes.len() as u64, sha256: String::new() };
        Self { path, file: Box::new(Cursor::new(bytes)), info }
    }

    pub(super) fn verify(&mut self) -> Result<()> {
        let is_intact = self.copy(Hashing::new(io::sink()))?.finish().1.sha256 == self.info.sha256;
        let altered = || refusal(&self.path, "its checksum differs from the manifest's; one was altered");
        is_intact.then_some(()).ok_or_else(altered)
    }

    pub(super) fn read(&mut self) -> Result<Vec<u8>> {
        self.copy(Vec::with_capacity(self.info.bytes as usize))
    }

    /// Handles that read their tensors when they are used.
    pub(super) fn into_tensors(mut self) -> Result<Vec<burn_pack::Tensor>> {
        let tensors = self
            .file
            .rewind()
            .map_err(Into::into)
            .and_then(|()| safetensors::list(self.info.bytes, self.file));
        tensors.map_err(|cause| Error::checkpoint(&self.path, format!("{cause:#}")))
    }

    fn copy<W: Write>(&mut self, mut out: W) -> Result<W> {
        let mut file = BufReader::with_capacity(1 << 20, &mut self.file);
        let copied = file.rewind().and_then(|()| io::copy(&mut file, &mut out));
        copied.map(|_| out).map_err(|cause| Error::checkpoint(&self.path, cause))
    }
}

/// Shards are often copied apart from each other, so their errors say what to do about that.
fn refusal(path: &Path, reason: &str) -> Error {
    match path.file_name().and_then(|name| shard_of(name.to_str()?)) {
        Some((_, rank)) => Error::checkpoint(
            path,
            format!(
                "{reason}; put back the shard that rank {rank} wrote in this very save, or use another checkpoint"
            ),
        ),
        None => Error::checkpoint(path, reason),
    }
}

struct Hashing<W> {
    file: W,
    hash: Sha256,
    bytes: u64,
}

impl<W> Hashing<W> {
    fn new(file: W) -> Self {
        Self { file, hash: Sha256::new(), bytes: 0 }
    }

    fn finish(self) -> (W, FileInfo) {
        (self.file, FileInfo { bytes: self.bytes, sha256: format!("{:x}", self.hash.finalize()) })
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.hash.update(&bytes[..written]);
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
