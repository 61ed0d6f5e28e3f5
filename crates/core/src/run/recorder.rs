//! Passes what was logged to the loggers and to `summary.json`.

use std::time::{Duration, Instant};

use super::components::Config;
use super::folder::{RunFolder, Summary};
use crate::error::{Result, guard_hook};
use crate::logger::{RunInfo, Stamp, Status};
use crate::media::Media;
use crate::{Activity, Context, Logger, Progress, Stage};

/// Checking the folder takes two system calls, which is a tenth of a tiny model's step.
const FOLDER_CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct Recorder<'t> {
    loggers: &'t mut [Box<dyn Logger>],
    /// Only rank 0 has it.
    pub(super) folder: Option<RunFolder>,
    /// The loggers are open, and the folder's files are this run's to write.
    pub(super) is_open: bool,
    /// The summary from before this `fit`, whose test scores hold until it takes a step.
    earlier_summary: Option<Summary>,
    folder_checked_at: Instant,
}

impl<'t> Recorder<'t> {
    pub(super) fn new(loggers: &'t mut [Box<dyn Logger>], folder: Option<RunFolder>) -> Self {
        Self { loggers, folder, is_open: false, earlier_summary: None, folder_checked_at: Instant::now() }
    }

    /// Fails if the folder was removed or moved while the run was live.
    pub(super) fn require_folder(&self) -> Result<()> {
        self.folder.iter().try_for_each(RunFolder::require_held)
    }

    pub(super) fn release_folder(&mut self) -> Result<()> {
        self.folder.take().map_or(Ok(()), RunFolder::release)
    }

    /// The same, unless it was checked just now. The trainer's own writes each check for themselves, so this only
    /// bounds how long hooks can go on writing there.
    pub(super) fn poll_folder(&mut self) -> Result<()> {
        if self.folder_checked_at.elapsed() < FOLDER_CHECK_INTERVAL {
            return Ok(());
        }
        self.folder_checked_at = Instant::now();
        self.require_folder()
    }

    /// Opens the loggers for a `fit`, and drops whatever they hold from after `step`.
    pub(super) fn open_for_fit(&mut self, config: &Config, step: u64) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let table = config.table();
        folder.write_config(&table.to_string())?;
        self.earlier_summary =
            folder.read_summary().filter(|summary| step > 0 && summary.global_step == step);
        self.open()?;
        let values = table.into_iter().map(|(name, value)| (name, serde_json::json!(value))).collect();
        self.each_logger(|logger| logger.rewind(step).and_then(|()| logger.log_hyperparameters(&values)))
    }

    /// Records `values`, and any pending media.
    pub(super) fn record(&mut self, ctx: &mut Context, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        if !values.is_empty() {
            self.each_logger(|logger| logger.log_scalars(at, values))?;
        }
        for (name, media) in std::mem::take(&mut ctx.media) {
            self.each_logger(|logger| match &media {
                Media::Text(text) => logger.log_text(at, &name, text),
                Media::Image(image) => logger.log_image(at, &name, image),
                Media::Histogram(values) => logger.log_histogram(at, &name, values),
            })?;
        }
        ctx.metrics.end_step();
        ctx.lap(Activity::Logging);
        Ok(())
    }

    pub(super) fn write_summary(
        &self,
        ctx: &Context,
        status: serde_json::Value,
        reason: Option<String>,
        validated_at: Option<u64>,
    ) -> Result<()> {
        let Some(folder) = self.folder.as_ref().filter(|_| self.is_open) else { return Ok(()) };
        let Progress { global_step, epoch, .. } = ctx.progress;
        let earlier = self.earlier_summary.iter().filter(|summary| summary.global_step == global_step);
        let own = ctx.metrics.iter().map(|(name, value)| (name.to_owned(), Some(value)));
        let metrics = earlier.flat_map(|summary| summary.metrics.clone()).chain(own).collect();
        folder.write_summary(&Summary { status, reason, global_step, epoch, validated_at, metrics })
    }

    /// Adds the results of `validate`, `test` or `predict` to the folder's last step. They may be for other weights
    /// than that step's, so they never replace what training logged.
    pub(super) fn record_evaluation(&mut self, ctx: &mut Context) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let mut summary = folder.read_summary().unwrap_or_else(|| Summary {
            status: serde_json::json!(Status::Completed),
            global_step: ctx.progress.global_step,
            epoch: ctx.progress.epoch,
            ..Summary::default()
        });
        let mut values = ctx.metrics.fresh();
        values.retain(|(name, _)| ctx.stage == Stage::Test || !summary.metrics.contains_key(name));
        summary.metrics.extend(values.iter().map(|(name, value)| (name.clone(), Some(*value))));
        folder.write_summary(&summary)?;
        // A killed run's logs go on past its summary, and its resume will rewind them.
        if summary.status == "running" {
            return Ok(());
        }
        self.open()?;
        self.record(ctx, Stamp::new(summary.global_step, summary.epoch.saturating_sub(1)), &values)?;
        self.close(Status::Completed)
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.each_logger(|logger| logger.flush())
    }

    pub(super) fn close(&mut self, status: Status) -> Result<()> {
        let closed = self.each_logger(|logger| logger.close(status));
        self.is_open = false;
        closed
    }

    fn open(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let run = RunInfo::new(&folder.dir);
        self.is_open = true;
        self.each_logger(|logger| logger.open(&run))
    }

    /// Calls every logger even if one fails, and returns the first error.
    fn each_logger(&mut self, mut call: impl FnMut(&mut dyn Logger) -> anyhow::Result<()>) -> Result<()> {
        if !self.is_open {
            return Ok(());
        }
        self.require_folder()?;
        let call =
            |logger: &mut Box<dyn Logger>| guard_hook(|| "a logger".to_owned(), || call(logger.as_mut()));
        self.loggers.iter_mut().map(call).fold(Ok(()), Result::and)
    }
}
