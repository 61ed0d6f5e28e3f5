//! Writes predictions to a file as they are made.

mod columns;

use std::path::PathBuf;

use anyhow::Result;
use columns::Columns;
use fulmen_core::internal::WholeFile;
use fulmen_core::{Callback, Context, Pass, Predictions, Stage};

/// Streams the rows of `predict` to one file, in the data's order and loader after loader.
///
/// The file appears when the last row is written; a run that fails leaves any earlier file as it was.
/// Turn `return_predictions` off if the rows do not fit in memory.
#[doc(alias = "BasePredictionWriter")]
pub struct PredictionWriter {
    path: PathBuf,
    format: Format,
    /// `Some` only on rank 0, and only during `predict`.
    file: Option<WholeFile>,
}

enum Format {
    JsonLines,
    Csv(Columns),
}

impl PredictionWriter {
    /// Writes each row as a line of JSON, in which a number that is not finite is `null`.
    pub fn json_lines(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), format: Format::JsonLines, file: None }
    }

    /// Writes CSV with a header: a column for each field of a struct or element of a tuple or list, or
    /// else the one column `prediction`. A nested value is JSON within its cell, and text that a
    /// spreadsheet would run as a formula gets a `'` in front.
    pub fn csv(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), format: Format::Csv(Columns::default()), file: None }
    }
}

impl Callback for PredictionWriter {
    fn setup(&mut self, ctx: &mut Context) -> Result<()> {
        if let Format::Csv(columns) = &mut self.format {
            *columns = Columns::default();
        }
        // A trial of a few batches must not replace real predictions.
        let writes = ctx.stage() == Stage::Predict && ctx.is_global_zero() && ctx.options().fast_dev_run == 0;
        self.file = writes.then(|| WholeFile::create(&self.path)).transpose()?;
        Ok(())
    }

    fn on_predictions(&mut self, _: &mut Context, _: &Pass, rows: &Predictions) -> Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        match &mut self.format {
            Format::JsonLines => {
                rows.json_rows().try_for_each(|row| Ok(file.write((row? + "\n").as_bytes())?))
            }
            Format::Csv(columns) => Ok(file.write(&columns.encode(rows.json_rows())?)?),
        }
    }

    fn on_evaluation_end(&mut self, _: &mut Context, _: &Pass) -> Result<()> {
        Ok(self.file.take().map_or(Ok(()), WholeFile::commit)?)
    }

    fn teardown(&mut self, _: &mut Context) -> Result<()> {
        self.file = None;
        Ok(())
    }
}
