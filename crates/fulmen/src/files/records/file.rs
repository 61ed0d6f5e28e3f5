//! What the formats of records have in common.

use std::fmt;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use fulmen_core::data::Items;
use sha2::{Digest, Sha256};

use crate::Error;
use crate::files::bytes::MIB;
use crate::files::{in_file, short_hash};

/// How much of all the files together a fingerprint reads, in blocks of what size.
const SAMPLE: u64 = 256 * MIB;
const SAMPLE_BLOCK: u64 = 64 << 10;

/// A row that has been read, and not yet parsed.
#[derive(Clone)]
pub(super) enum Row {
    Line(Arc<[u8]>),
    #[cfg(feature = "parquet")]
    Arrow(Arc<arrow_array::RecordBatch>, usize),
    /// It keeps its place, so that the rows after it keep theirs.
    Corrupt(Arc<str>),
}

/// Loads a file's row by its index, and gives its place too.
pub(super) type Load = Box<dyn Fn(usize) -> Result<(u64, Row)> + Send + Sync>;

/// One file of records. A *place* in it is a byte or a row, as suits the format.
pub(super) trait Format: Send + Sync {
    fn file(&self) -> &DataFile;

    /// How much of a stream it makes up.
    fn size(&self) -> u64;

    /// The blocks of places that belong to this `part` of its size. Each can be read by itself.
    fn blocks(&self, part: Range<u64>) -> Vec<Range<u64>>;

    /// The rows that start in `block`, at or after the place `from`.
    fn read(self: Arc<Self>, block: Range<u64>, from: u64) -> Result<Items<(u64, Row)>>;

    /// The number of rows, and a way to load any.
    fn index(self: Arc<Self>) -> Result<(usize, Load)>;

    /// A place in the words of a message. It may read the file.
    fn describe(&self, place: u64) -> String;
}

/// Where a row is. It is put into words only if its error is shown.
#[derive(Clone)]
pub(super) struct Position {
    pub(super) file: Arc<dyn Format>,
    pub(super) place: u64,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.file.file().path.display(), self.file.describe(self.place))
    }
}

/// A file that is opened again and again, and must stay as it was.
pub(super) struct DataFile {
    pub(super) path: PathBuf,
    pub(super) len: u64,
    modified: Option<SystemTime>,
}

impl DataFile {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let metadata = path.metadata().context("cannot open it")?;
        ensure!(metadata.is_file(), "it is a pipe or a device, which cannot be read twice; give a file");
        Ok(Self { path: path.to_owned(), len: metadata.len(), modified: metadata.modified().ok() })
    }

    pub(super) fn open(&self) -> io::Result<File> {
        let file = File::open(&self.path)?;
        let is_same = |now: Metadata| now.len() == self.len && now.modified().ok() == self.modified;
        if !is_same(file.metadata()?) {
            return Err(io::Error::other(
                "it has changed since the program opened it; start the program again",
            ));
        }
        Ok(file)
    }

    /// Adds its length and about `bytes` of it, in blocks that are evenly spaced and include the first and the last.
    fn sample(&self, bytes: u64, hasher: &mut Sha256) -> io::Result<()> {
        let (mut file, blocks) = (self.open()?, bytes.div_ceil(SAMPLE_BLOCK).max(2));
        let last = u128::from(self.len.saturating_sub(SAMPLE_BLOCK));
        hasher.update(self.len.to_le_bytes());
        let mut block = vec![0; self.len.min(SAMPLE_BLOCK) as usize];
        for index in 0..blocks {
            file.seek(SeekFrom::Start((last * u128::from(index) / u128::from(blocks - 1)) as u64))?;
            file.read_exact(&mut block)?;
            hasher.update(&block);
        }
        Ok(())
    }
}

/// Of the content and not of names or times, so that a copy on another host has the same.
pub(super) fn fingerprint(files: &[&DataFile]) -> Result<String, Error> {
    let (mut hasher, total) = (Sha256::new(), files.iter().map(|file| file.len).sum::<u64>());
    for file in files {
        let share = u128::from(file.len) * u128::from(SAMPLE) / u128::from(total.max(SAMPLE));
        file.sample(share as u64, &mut hasher)
            .context("cannot read it")
            .map_err(in_file(file.path.display()))?;
    }
    Ok(format!("{} file(s) of {total} bytes with hash {}", files.len(), short_hash(hasher)))
}

/// `part`, cut at each of the ascending `cuts` that is inside it.
pub(super) fn cut_at(part: Range<u64>, cuts: impl Iterator<Item = u64>) -> Vec<Range<u64>> {
    let inner = cuts.filter(|cut| part.contains(cut));
    let ends: Vec<_> = [part.start].into_iter().chain(inner).chain([part.end]).collect();
    ends.windows(2).map(|pair| pair[0]..pair[1]).filter(|block| !block.is_empty()).collect()
}
