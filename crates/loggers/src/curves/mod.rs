//! `curves.svg`.

mod axis;
mod chart;
mod series;

use std::collections::BTreeMap;
use std::io::BufReader;
use std::path::PathBuf;

use anyhow::Result;
use fulmen_core::internal::WholeFile;
use fulmen_core::logger::{Logger, RunInfo, Stamp, Status};

use self::series::Series;
use crate::files::open_if_present;
use crate::opened;

const HISTORY: &str = ".curves.json";

/// Draws the whole run's learning curves into `curves.svg` when the run ends, however it ends.
///
/// It needs no other logger: it keeps at most 512 points of each metric, and saves them in
/// `.curves.json` at each checkpoint for a resume to continue. In a longer run a point is the mean of
/// neighbouring steps, drawn within a band from their least value to their greatest.
///
/// Names that differ only in a leading `train_`, `val_` or `test_` share a chart.
#[derive(Debug, Default)]
pub struct CurvesLogger {
    history: Option<History>,
}

#[derive(Debug)]
struct History {
    dir: PathBuf,
    metrics: BTreeMap<String, Series>,
}

impl History {
    fn save(&self) -> Result<()> {
        Ok(WholeFile::replace(&self.dir.join(HISTORY), &serde_json::to_vec(&self.metrics)?)?)
    }
}

impl CurvesLogger {
    /// A logger that writes into the run folder.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Logger for CurvesLogger {
    fn open(&mut self, run: &RunInfo) -> Result<()> {
        self.history = None;
        let path = run.dir.join(HISTORY);
        let saved = open_if_present(&path)?.map(|file| serde_json::from_reader(BufReader::new(file)));
        // A picture is not worth refusing to resume for.
        let saved = saved.transpose().unwrap_or_else(|error| {
            tracing::warn!("{} is damaged ({error}), so the curves will start here", path.display());
            None
        });
        self.history = Some(History { dir: run.dir.clone(), metrics: saved.unwrap_or_default() });
        Ok(())
    }

    fn rewind(&mut self, step: u64) -> Result<()> {
        opened(&mut self.history)?.metrics.retain(|_, series| {
            series.rewind(step);
            !series.points().is_empty()
        });
        Ok(())
    }

    fn log_scalars(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        let metrics = &mut opened(&mut self.history)?.metrics;
        for (name, value) in values {
            match metrics.get_mut(name) {
                Some(series) => series.push(at.step, *value),
                None => metrics.entry(name.clone()).or_default().push(at.step, *value),
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.history.as_ref().map_or(Ok(()), History::save)
    }

    fn close(&mut self, _: Status) -> Result<()> {
        let Some(history) = self.history.take() else { return Ok(()) };
        history.save()?;
        Ok(WholeFile::replace(&history.dir.join("curves.svg"), chart::draw(&history.metrics)?.as_bytes())?)
    }
}
