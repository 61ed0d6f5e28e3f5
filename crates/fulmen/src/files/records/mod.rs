//! Data sets in JSON Lines or Parquet files, read by index or as a stream.

mod file;
mod json_lines;
#[cfg(feature = "parquet")]
mod parquet;
mod partitions;
mod paths;
mod stream;

use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use fulmen_core::data::Source;
use fulmen_core::internal::refuse;
use serde::de::DeserializeOwned;

use self::file::{DataFile, Format, Position, Row};
pub use self::stream::RecordStream;
use super::in_file;
use crate::Error;

/// The rows of some JSON Lines or Parquet files, each of which serde reads as a `T`.
///
/// A path is a file, a folder, or a pattern such as `data/train-*.parquet`. Files come in the order of their names.
/// The sources have a [fingerprint](Source::fingerprint) of the files, and a row is parsed when it is loaded, so
/// [`Source::skip_corrupt`] applies.
pub struct Records<T> {
    files: Vec<Arc<dyn Format>>,
    fingerprint: String,
    row: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned + 'static> Records<T> {
    /// Files in UTF-8 with one JSON value on each line, gzipped or not. A line may take up to 256 MiB.
    #[doc(alias("jsonl", "ndjson"))]
    pub fn json_lines(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self, Error> {
        Self::open(paths, json_lines::ENDINGS, |file| Ok(Arc::new(json_lines::JsonLines::open(file)?)))
    }

    /// Parquet files. If `T` is a struct, only the columns that it has fields for are read.
    #[cfg(feature = "parquet")]
    pub fn parquet(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self, Error> {
        Self::open(paths, &[".parquet"], |file| Ok(Arc::new(parquet::Parquet::open::<T>(file)?)))
    }

    fn open(
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        endings: &[&str],
        open: fn(DataFile) -> Result<Arc<dyn Format>>,
    ) -> Result<Self, Error> {
        let mut files = Vec::new();
        for path in paths {
            for path in paths::expand(path.as_ref(), endings).map_err(in_file(path.as_ref().display()))? {
                files.push(DataFile::new(&path).and_then(open).map_err(in_file(path.display()))?);
            }
        }
        if files.is_empty() {
            refuse!("the list of data files is empty; give a file or a folder");
        }
        let fingerprint = file::fingerprint(&Vec::from_iter(files.iter().map(|it| it.file())))?;
        Ok(Self { files, fingerprint, row: PhantomData })
    }

    /// The rows by index, which a loader can shuffle and a program can split.
    ///
    /// Plain JSON Lines are scanned once, and take 8 bytes of memory for each row. Gzipped lines and Parquet columns
    /// are kept in memory; if those do not fit, use a [`stream`](Self::stream).
    pub fn source(&self) -> Result<Source<T>, Error> {
        let (mut indices, mut ends) = (Vec::new(), vec![0]);
        for file in &self.files {
            let (len, load) = file.clone().index().map_err(in_file(file.file().path.display()))?;
            indices.push((file.clone(), load));
            ends.push(ends[ends.len() - 1] + len);
        }
        let source = Source::from_fn(ends[ends.len() - 1], move |index| {
            let number = ends.partition_point(|&end| end <= index) - 1;
            let (file, load) = &indices[number];
            let (place, row) =
                load(index - ends[number]).with_context(|| file.file().path.display().to_string())?;
            parse(&row, Position { file: file.clone(), place })
        });
        Ok(source.fingerprint(&self.fingerprint))
    }

    /// The rows as a stream, in so many `partitions` of about equal size. Make that divisible by every number of
    /// ranks that the run may have.
    pub fn stream(&self, partitions: usize) -> RecordStream<T> {
        let Self { files, fingerprint, row } = self;
        RecordStream::new(
            Self { files: files.clone(), fingerprint: fingerprint.clone(), row: *row },
            partitions,
        )
    }
}

fn parse<T: DeserializeOwned>(row: &Row, position: Position) -> Result<T> {
    let parsed = match row {
        Row::Line(line) => json_lines::parse(line),
        #[cfg(feature = "parquet")]
        Row::Arrow(batch, index) => parquet::parse(batch, *index),
        Row::Corrupt(cause) => Err(anyhow::anyhow!("{cause}")),
    };
    parsed.context(position)
}
