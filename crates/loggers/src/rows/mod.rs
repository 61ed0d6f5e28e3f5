//! Files with one row for each step: CSV and JSON Lines.

mod csv;
mod csv_reader;
mod json_lines;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_core::internal::WholeFile;
use fulmen_core::logger::Stamp;

pub use self::csv::CsvLogger;
pub use self::json_lines::JsonLinesLogger;
use crate::appender::Appender;
use crate::files::{cannot, open_if_present, truncate};

/// Implements `new` and `Logger` for a type whose field `file` is an `Option<RowFile<_>>`.
macro_rules! impl_logger {
    ($logger:ty, $file_name:literal) => {
        impl $logger {
            /// A logger that writes into the run folder.
            pub fn new() -> Self {
                Self::default()
            }
        }

        impl fulmen_core::Logger for $logger {
            fn open(&mut self, run: &fulmen_core::logger::RunInfo) -> Result<()> {
                // The old file is flushed and closed first, because the new one may be the same file.
                self.file = None;
                self.file = Some(RowFile::open(run.dir.join($file_name))?);
                Ok(())
            }

            fn rewind(&mut self, step: u64) -> Result<()> {
                crate::opened(&mut self.file)?.rewind(step)
            }

            fn log_scalars(
                &mut self,
                at: fulmen_core::logger::Stamp,
                values: &[(String, f64)],
            ) -> Result<()> {
                crate::opened(&mut self.file)?.add(at, values)
            }

            fn flush(&mut self) -> Result<()> {
                self.file.as_mut().map_or(Ok(()), |file| file.out.flush())
            }

            fn close(&mut self, _: fulmen_core::logger::Status) -> Result<()> {
                self.file.take().map_or(Ok(()), |mut file| file.out.flush())
            }
        }
    };
}
use impl_logger;

#[derive(Clone, Debug)]
struct Row<K> {
    at: Stamp,
    values: Vec<(K, f64)>,
}

impl<K: Ord> Row<K> {
    fn merge(&mut self, newer: Self) {
        let replaced: BTreeSet<_> = newer.values.iter().map(|(key, _)| key).collect();
        self.values.retain(|(key, _)| !replaced.contains(key));
        self.values.extend(newer.values);
    }
}

/// A file's rows, each with its line number.
type Rows<K> = Box<dyn Iterator<Item = Result<(u64, Row<K>)>>>;

/// A file format for rows.
trait Format: Default {
    /// What identifies a metric in a row.
    type Key: Clone + Ord;

    /// A metric's key. A new metric may add a column to the header.
    fn key(&mut self, name: &str) -> Self::Key;

    fn header_columns(&self) -> usize {
        0
    }

    /// Reads the rows lazily, and skips a last line that a kill cut short.
    fn read(&mut self, file: File, path: &Path) -> Result<Rows<Self::Key>>;

    fn header(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn line(&self, row: &Row<Self::Key>) -> Result<Vec<u8>>;
}

/// Refuses a file that someone changed, since continuing it would lose what it holds.
fn refusal(path: &Path, line: u64, cause: impl Display) -> anyhow::Error {
    let fix = "correct the file, or move it away to begin a new one";
    fulmen_core::Error::Config(format!("{}, line {line}: {cause}; {fix}", path.display())).into()
}

/// A file whose rows have increasing steps. It changes by appending, by atomic replacement, and by
/// replacing a last row that has a backup, so a kill can do no worse than cut its last line short.
#[derive(Debug)]
struct RowFile<F: Format> {
    path: PathBuf,
    format: F,
    out: Appender,
    last: Option<Row<F::Key>>,
}

impl<F: Format> RowFile<F> {
    /// Checks an existing file, and brings it into the form that new rows will have.
    fn open(path: PathBuf) -> Result<Self> {
        let mut format = F::default();
        let backup = backup_path(&path);
        let rows = open_if_present(&backup)?.map(|file| format.read(file, &backup)).transpose()?;
        let backed_up = rows.into_iter().flatten().next().transpose()?.map(|(_, row)| row);
        let last = rewrite(&path, &mut format, u64::MAX, backed_up)?;
        if backup.exists() {
            fs::remove_file(&backup).map_err(cannot("remove", &backup))?;
        }
        Ok(Self { out: Appender::open(&path)?, path, format, last })
    }

    fn add(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        let columns = self.format.header_columns();
        let row =
            Row { at, values: values.iter().map(|(name, value)| (self.format.key(name), *value)).collect() };
        match &mut self.last {
            _ if row.values.is_empty() => Ok(()),
            _ if self.format.header_columns() > columns => self.rewrite(u64::MAX, Some(row)),
            Some(last) if row.at.step < last.at.step => self.rewrite(u64::MAX, Some(row)),
            Some(last) if row.at.step == last.at.step => {
                let old = self.format.line(last)?;
                last.merge(row);
                let new = self.format.line(last)?;
                if self.out.amend(&new) || self.replace_last_line(&old, &new)? {
                    return Ok(());
                }
                self.rewrite(u64::MAX, self.last.clone())
            }
            last => self.out.append(&self.format.line(last.insert(row))?),
        }
    }

    /// Replaces the last line in place. A run on a stream does this in each epoch, and would otherwise copy
    /// the whole file each time. Returns false if the file does not end with `old`, as after an edit.
    fn replace_last_line(&mut self, old: &[u8], new: &[u8]) -> Result<bool> {
        self.out.flush()?;
        let Ok(Some(start)) = find_ending(&self.path, old) else { return Ok(false) };
        let backup = backup_path(&self.path);
        WholeFile::replace(&backup, &[&self.format.header()?, new].concat())?;
        // It may replace a link by a copy.
        self.out.while_closed(|| truncate(&self.path, start))?;
        self.out.append(new)?;
        self.out.flush()?;
        fs::remove_file(&backup).map_err(cannot("remove", &backup))?;
        Ok(true)
    }

    fn rewind(&mut self, step: u64) -> Result<()> {
        if self.last.as_ref().is_some_and(|last| last.at.step > step) {
            self.rewrite(step, None)?;
        }
        Ok(())
    }

    fn rewrite(&mut self, last_step: u64, addition: Option<Row<F::Key>>) -> Result<()> {
        self.last = self.out.while_closed(|| rewrite(&self.path, &mut self.format, last_step, addition))?;
        Ok(())
    }
}

/// Where the last row is kept while it is replaced.
fn backup_path(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.last", path.file_name().unwrap_or_default().display()))
}

/// The offset of `ending`, if the file ends with that.
fn find_ending(path: &Path, ending: &[u8]) -> io::Result<Option<u64>> {
    let mut file = File::open(path)?;
    let start = file.metadata()?.len().saturating_sub(ending.len() as u64);
    let mut found = Vec::new();
    file.seek(SeekFrom::Start(start))?;
    file.read_to_end(&mut found)?;
    Ok((found == ending).then_some(start))
}

/// Replaces the file by its rows up to `last_step` with `addition` merged in, and returns the last row.
fn rewrite<F: Format>(
    path: &Path,
    format: &mut F,
    last_step: u64,
    mut addition: Option<Row<F::Key>>,
) -> Result<Option<Row<F::Key>>> {
    let rows = open_if_present(path)?.map(|file| format.read(file, path)).transpose()?;
    let mut out = WholeFile::in_run_folder(path)?;
    out.write(&format.header()?)?;
    let (mut previous, mut last) = (None, None);
    let mut keep = |row| anyhow::Ok(out.write(&format.line(last.insert(row))?)?);
    for row in rows.into_iter().flatten() {
        let (line, mut row) = row?;
        let step = row.at.step;
        if let Some(previous) = previous.replace(step).filter(|&previous| previous >= step) {
            let cause = format!("step {step} follows step {previous}, but rows must be sorted by step");
            return Err(refusal(path, line, cause));
        }
        match addition.take_if(|addition| addition.at.step <= step) {
            Some(addition) if addition.at.step == step => row.merge(addition),
            Some(addition) => keep(addition)?,
            None => {}
        }
        if step <= last_step {
            keep(row)?;
        }
    }
    addition.map_or(Ok(()), keep)?;
    // Without the sync, a power cut could leave an empty file in place of the old rows.
    if previous.is_some() { out.commit() } else { out.commit_unsynced() }?;
    Ok(last)
}
