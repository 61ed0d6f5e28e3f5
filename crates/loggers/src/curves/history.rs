//! Every metric's series, and `.curves.json`, which keeps them for a resume.
//!
//! The file's first line has all the series, and each later line has the changes of one save.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_core::internal::WholeFile;

use super::series::{Change, Series};
use crate::files::{cannot, open_if_present};

/// A file below this size is not worth replacing.
const SMALL_FILE: u64 = 16 << 10;

#[derive(Debug)]
pub(super) struct History {
    path: PathBuf,
    metrics: BTreeMap<String, Series>,
    /// `None` if the next save must replace the file.
    saved: Option<Saved>,
}

/// The file's size, in bytes.
#[derive(Debug)]
struct Saved {
    first_line: u64,
    length: u64,
}

impl History {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let (path, mut metrics) = (dir.join(".curves.json"), BTreeMap::<_, Series>::new());
        let file = open_if_present(&path)?.map(BufReader::new);
        let lines = file.into_iter().flat_map(|file| {
            serde_json::Deserializer::from_reader(file).into_iter::<BTreeMap<String, Change>>()
        });
        for (index, line) in lines.enumerate() {
            match line {
                Ok(line) => {
                    line.into_iter().for_each(|(name, change)| metrics.entry(name).or_default().apply(change))
                }
                // A kill cut this save short, so no checkpoint followed it.
                Err(error) if error.is_eof() && index > 0 => break,
                // Damage only warns, because a gap in the picture is no reason to refuse a resume.
                Err(error) => {
                    tracing::warn!("{} is damaged ({error}), so the curves will lack steps", path.display());
                    break;
                }
            }
        }
        Ok(Self { path, metrics, saved: None })
    }

    pub(super) fn metrics(&self) -> &BTreeMap<String, Series> {
        &self.metrics
    }

    pub(super) fn push(&mut self, name: &str, step: u64, value: f64) {
        match self.metrics.get_mut(name) {
            Some(series) => series.push(step, value),
            None => self.metrics.entry(name.to_owned()).or_default().push(step, value),
        }
    }

    pub(super) fn rewind(&mut self, step: u64) {
        self.saved = None;
        self.metrics.retain(|_, series| {
            series.rewind(step);
            !series.points().is_empty()
        });
    }

    /// Appends the changes. Replacing the file only once it has doubled keeps the total cost linear.
    pub(super) fn save(&mut self) -> Result<()> {
        let is_untouched =
            |saved: &Saved| fs::metadata(&self.path).is_ok_and(|file| file.len() == saved.length);
        let has_room = |saved: &Saved| saved.length < SMALL_FILE.max(2 * saved.first_line);
        let Some(saved) = self.saved.take().filter(has_room).filter(is_untouched) else {
            return self.save_whole();
        };
        let line = self.changes()?;
        let mut file = File::options().append(true).open(&self.path).map_err(cannot("write", &self.path))?;
        file.write_all(&line).map_err(cannot("write", &self.path))?;
        self.saved = Some(Saved { length: saved.length + line.len() as u64, ..saved });
        Ok(())
    }

    pub(super) fn save_whole(&mut self) -> Result<()> {
        self.saved = None;
        self.metrics.values_mut().for_each(Series::mark_unsaved);
        let line = self.changes()?;
        WholeFile::replace(&self.path, &line)?;
        self.saved = Some(Saved { first_line: line.len() as u64, length: line.len() as u64 });
        Ok(())
    }

    fn changes(&mut self) -> Result<Vec<u8>> {
        let changes =
            self.metrics.iter_mut().filter_map(|(name, series)| Some((name, series.take_change()?)));
        let mut line = serde_json::to_vec(&changes.collect::<BTreeMap<_, _>>())?;
        line.push(b'\n');
        Ok(line)
    }
}
