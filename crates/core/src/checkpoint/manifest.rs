//! `manifest.json`: the format's version, and the size and checksum of every other file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::store::STAGING;
use super::{MODEL_FILE, RECORD_FILE, Store, TENSORS_FILE, TRAINING_FILE, shard};
use crate::error::{Error, Result};
use crate::fs::file_size;

pub(super) const MANIFEST_FILE: &str = "manifest.json";
const FORMAT: &str = "fulmen-checkpoint";
const ALWAYS_LISTED: [&str; 3] = [MODEL_FILE, RECORD_FILE, TENSORS_FILE];
pub(super) const NEWEST_VERSION: u64 = 2;
const LARGEST_MANIFEST: u64 = 1 << 20;
/// How long a name may be absent between two renames, where they cannot be one.
const LONGEST_ABSENCE: Duration = Duration::from_secs(2);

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

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Listing {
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

    /// Writes a file into `dir`, syncs it and lists it.
    pub(super) fn add(
        &mut self,
        dir: &Path,
        name: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        self.list(name.to_owned(), write_file(&dir.join(name), fill)?);
        Ok(())
    }

    pub(super) fn list(&mut self, name: String, listing: Listing) {
        self.files.insert(name, listing);
    }

    pub(super) fn write(self, dir: &Path) -> Result<()> {
        write_file(&dir.join(MANIFEST_FILE), |out| Ok(serde_json::to_writer_pretty(out, &self)?)).map(drop)
    }
}

pub(super) fn may_list(name: &str) -> bool {
    ALWAYS_LISTED.contains(&name) || name == TRAINING_FILE || shard::is_file_name(name)
}

/// Writes a file and syncs it.
pub(super) fn write_file(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<Listing> {
    let write = || {
        let mut out = Hashing::new(BufWriter::new(File::create(path)?));
        fill(&mut out)?;
        let (file, listing) = out.finish();
        file.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
        Ok(listing)
    };
    write().map_err(Error::io("write", path))
}

#[derive(Default)]
pub(super) struct Verified {
    pub(super) version: u64,
    pub(super) files: BTreeMap<String, Vec<u8>>,
    /// They are left on disk, because together they may not fit in memory.
    pub(super) shards: BTreeMap<String, Listed>,
}

/// Reads the checkpoint in `dir`, and starts again if a live run replaces it.
pub(super) fn read_verified(dir: &Path) -> Result<Verified> {
    let identity = || fs::metadata(dir.join(MANIFEST_FILE)).ok().map(|it| (it.ino(), it.modified().ok()));
    let deadline = Instant::now() + LONGEST_ABSENCE;
    loop {
        let is_being_saved = || dir.with_file_name(STAGING).is_dir() && Instant::now() < deadline;
        let before = identity();
        match read_once(dir) {
            Err(_) if !dir.exists() && is_being_saved() => thread::sleep(Duration::from_millis(1)),
            Err(_) if identity() != before => {}
            outcome => return outcome,
        }
    }
}

/// The manifest's numbers never size an allocation, and its names never leave the folder.
fn read_once(dir: &Path) -> Result<Verified> {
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
    let mut verified = Verified { version: manifest.header.version, ..Verified::default() };
    // All are opened first, so that they can still be read if the run replaces the checkpoint meanwhile.
    let open = |(name, listing): (String, Listing)| Ok((listing.open(dir.join(&name))?, name));
    for (listed, name) in manifest.files.into_iter().map(open).collect::<Result<Vec<_>>>()? {
        if shard::is_file_name(&name) {
            listed.copy(io::sink())?;
            verified.shards.insert(name, listed);
        } else {
            verified.files.insert(name, listed.read()?);
        }
    }
    Ok(verified)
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
        Header { version: 1..=NEWEST_VERSION, .. } => {}
        Header { version, .. } => {
            return Err(format!(
                "it has format version {version}, and this Fulmen reads up to {NEWEST_VERSION}; use a newer Fulmen"
            ));
        }
    }
    let manifest: Manifest = serde_json::from_slice(bytes).map_err(malformed)?;
    if let Some(stray) = manifest.files.keys().find(|name| !may_list(name)) {
        return Err(format!("it lists {stray:?}, which is not a file of a checkpoint"));
    }
    match ALWAYS_LISTED.iter().find(|name| !manifest.files.contains_key(**name)) {
        Some(missing) => Err(format!("it does not list {missing}")),
        None => Ok(manifest),
    }
}

/// An open file that has its listed size.
pub(super) struct Listed {
    path: PathBuf,
    file: File,
    listing: Listing,
}

impl Listing {
    fn open(self, path: PathBuf) -> Result<Listed> {
        let refused = |reason: String| Error::checkpoint(&path, reason);
        let size = file_size(&path).map_err(refused)?;
        if size != self.bytes {
            return Err(refused(format!(
                "it has {size} bytes and the manifest says {}; one was truncated or altered",
                self.bytes
            )));
        }
        let file = File::open(&path).map_err(|cause| refused(cause.to_string()))?;
        Ok(Listed { path, file, listing: self })
    }
}

impl Listed {
    pub(super) fn read(&self) -> Result<Vec<u8>> {
        self.copy(Vec::with_capacity(self.listing.bytes as usize))
    }

    /// Copies the file to `out`, if it has its listed checksum.
    fn copy<W: Write>(&self, out: W) -> Result<W> {
        let (mut file, mut out) = (BufReader::with_capacity(1 << 20, &self.file), Hashing::new(out));
        let copied = file.rewind().and_then(|()| io::copy(&mut file, &mut out));
        copied.map_err(|cause| Error::checkpoint(&self.path, cause))?;
        let (copy, found) = out.finish();
        (found.sha256 == self.listing.sha256).then_some(copy).ok_or_else(|| {
            Error::checkpoint(&self.path, "its checksum differs from the manifest's; one was altered")
        })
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

    fn finish(self) -> (W, Listing) {
        (self.file, Listing { bytes: self.bytes, sha256: format!("{:x}", self.hash.finalize()) })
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
