//! `manifest.json`: the format's version, and the size and checksum of every other file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{MODEL_FILE, RECORD_FILE, Store, TENSORS_FILE};
use crate::error::{Error, Result};

pub(super) const MANIFEST_FILE: &str = "manifest.json";
const FORMAT: &str = "fulmen-checkpoint";
const VERSION: u64 = 1;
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
    files: BTreeMap<String, Listing>,
}

#[derive(Serialize, Deserialize)]
struct Listing {
    bytes: u64,
    sha256: String,
}

impl Manifest {
    pub(super) fn new() -> Self {
        Self { header: Header { format: FORMAT.to_owned(), version: VERSION }, files: BTreeMap::new() }
    }

    /// Writes a file into `dir`, syncs it and lists it.
    pub(super) fn add(
        &mut self,
        dir: &Path,
        name: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let path = dir.join(name);
        let write = || {
            let mut out =
                Hashing { file: BufWriter::new(File::create(&path)?), hash: Sha256::new(), bytes: 0 };
            fill(&mut out)?;
            out.file.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
            Ok(Listing { bytes: out.bytes, sha256: format!("{:x}", out.hash.finalize()) })
        };
        self.files.insert(name.to_owned(), write().map_err(Error::io("write", &path))?);
        Ok(())
    }

    pub(super) fn write(self, dir: &Path) -> Result<()> {
        Self::new().add(dir, MANIFEST_FILE, |out| Ok(serde_json::to_writer_pretty(out, &self)?))
    }
}

/// Reads the files that the manifest in `dir` lists. Its numbers never size an allocation, and its
/// names never leave the folder.
pub(super) fn read_verified(dir: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    if !dir.is_dir() {
        let reason = if dir.exists() {
            "it is a file; give the checkpoint's folder"
        } else {
            "no such checkpoint folder"
        };
        return Err(Error::checkpoint(dir, reason));
    }
    let path = dir.join(MANIFEST_FILE);
    if !path.exists() && Store::of_run(dir).dir().is_dir() {
        return Err(Error::checkpoint(
            dir,
            "it is a run folder; give its `checkpoints/last`, or make it the run_dir and resume `auto`",
        ));
    }
    let manifest = read_manifest(&path).map_err(|reason| Error::checkpoint(&path, reason))?;
    let read = |(name, listing): (String, Listing)| {
        let path = dir.join(&name);
        Ok((name, read_listed(&path, &listing).map_err(|reason| Error::checkpoint(&path, reason))?))
    };
    manifest.files.into_iter().map(read).collect()
}

fn read_manifest(path: &Path) -> Result<Manifest, String> {
    let size = file_size(path)?;
    if size > LARGEST_MANIFEST {
        return Err(format!("it has {size} bytes, and a manifest has at most {LARGEST_MANIFEST}"));
    }
    let bytes = fs::read(path).map_err(|cause| cause.to_string())?;
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
    let malformed = |cause| format!("it is not a whole manifest ({cause})");
    match serde_json::from_slice(bytes).map_err(malformed)? {
        Header { format, .. } if format != FORMAT => {
            return Err(format!("its format is {format:?}, not {FORMAT:?}"));
        }
        Header { version: VERSION, .. } => {}
        Header { version, .. } => {
            return Err(format!(
                "it has format version {version}, and this Fulmen reads version {VERSION}; use a newer Fulmen"
            ));
        }
    }
    let manifest: Manifest = serde_json::from_slice(bytes).map_err(malformed)?;
    let expected = [MODEL_FILE, RECORD_FILE, TENSORS_FILE];
    if let Some(stray) = manifest.files.keys().find(|name| !expected.contains(&name.as_str())) {
        return Err(format!("it lists {stray:?}, which is not a file of a checkpoint"));
    }
    match expected.iter().find(|name| !manifest.files.contains_key(**name)) {
        Some(missing) => Err(format!("it does not list {missing}")),
        None => Ok(manifest),
    }
}

fn read_listed(path: &Path, listing: &Listing) -> Result<Vec<u8>, String> {
    let size = file_size(path)?;
    if size != listing.bytes {
        return Err(format!(
            "it has {size} bytes and the manifest says {}; one was truncated or altered",
            listing.bytes
        ));
    }
    let bytes = fs::read(path).map_err(|cause| cause.to_string())?;
    let is_intact = format!("{:x}", Sha256::digest(&bytes)) == listing.sha256;
    is_intact
        .then_some(bytes)
        .ok_or_else(|| "its checksum differs from the manifest's; one was altered".to_owned())
}

/// Only a regular file has a size: opening a pipe could block for good.
pub(super) fn file_size(path: &Path) -> Result<u64, String> {
    let metadata = fs::metadata(path).map_err(|cause| cause.to_string())?;
    metadata.is_file().then_some(metadata.len()).ok_or_else(|| "it is not a regular file".to_owned())
}

struct Hashing {
    file: BufWriter<File>,
    hash: Sha256,
    bytes: u64,
}

impl Write for Hashing {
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
