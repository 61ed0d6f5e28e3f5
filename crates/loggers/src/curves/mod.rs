//! `curves.svg`.

mod chart;
mod history;
mod series;

use std::path::PathBuf;

use anyhow::Result;
use fulmen_core::internal::WholeFile;
use fulmen_core::logger::{Logger, RunInfo, Stamp, Status};

use self::history::History;
use crate::files::own_path;
use crate::opened;

/// Draws the whole run's learning curves into `curves.svg` when the run ends, however it ends.
///
/// It needs no other logger: it keeps at most 512 points of each metric, and saves them in
/// `.curves.json` at each checkpoint for a resume to continue. In a longer run a point is the mean of
/// neighbouring steps, drawn within a band from their least value to their greatest.
///
/// Names that differ only in a leading `train_`, `val_` or `test_` share a chart. A `curves.svg`
/// that it did not draw is kept, and the curves go into `curves.1.svg`.
#[derive(Debug, Default)]
pub struct CurvesLogger {
    history: Option<History>,
    picture: PathBuf,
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
        self.history = Some(History::open(&run.dir)?);
        self.picture = run.dir.join("curves.svg");
        Ok(())
    }

    fn rewind(&mut self, step: u64) -> Result<()> {
        opened(&mut self.history)?.rewind(step);
        Ok(())
    }

    fn log_scalars(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        let history = opened(&mut self.history)?;
        for (name, value) in values {
            history.push(name, at.step, *value);
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.history.as_mut().map_or(Ok(()), History::save)
    }

    fn close(&mut self, _: Status) -> Result<()> {
        let Some(mut history) = self.history.take() else { return Ok(()) };
        history.save_whole()?;
        let path = own_path(&self.picture, |start| fulmen_plot::has_title(start, chart::TITLE));
        Ok(WholeFile::replace(&path, chart::draw(history.metrics()).as_bytes())?)
    }
}
