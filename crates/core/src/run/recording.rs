//! Passes what was logged to the loggers and to `summary.json`.

use serde::{Deserialize, Serialize};

use super::Run;
use super::folder::Summary;
use super::training::Training;
use crate::error::{Result, guard_hook};
use crate::logger::{Image, RunInfo, Stamp, Status};
use crate::{Activity, Logger, Progress};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Media {
    Text(String),
    Image(#[serde(with = "SavedImage")] Image),
    Histogram(Vec<f32>),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Image")]
struct SavedImage {
    width: usize,
    height: usize,
    channels: usize,
    pixels: Vec<u8>,
}

impl Run<'_> {
    /// Calls every logger even if one fails, and returns the first error.
    fn each_logger(&mut self, mut call: impl FnMut(&mut dyn Logger) -> anyhow::Result<()>) -> Result<()> {
        if self.is_recording {
            self.require_folder()?;
        }
        let loggers = self.trainer.loggers.iter_mut().filter(|_| self.is_recording);
        let results: Vec<_> =
            loggers.map(|logger| guard_hook(|| "a logger".to_owned(), || call(logger.as_mut()))).collect();
        results.into_iter().collect()
    }

    pub(super) fn open_loggers(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let run = RunInfo::new(&folder.dir);
        self.is_recording = true;
        self.each_logger(|logger| logger.open(&run))
    }

    /// Takes the folder over for a `fit` whose logs hold up to `step`.
    pub(super) fn begin_recording_fit(&mut self, step: u64) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        folder.write_config(&self.trainer.config_toml())?;
        self.earlier_summary =
            folder.read_summary().filter(|summary| step > 0 && summary.global_step == step);
        self.open_loggers()?;
        let values = self.trainer.hyperparameters();
        self.each_logger(|logger| logger.rewind(step).and_then(|()| logger.log_hyperparameters(&values)))
    }

    /// Records `values` and any pending media.
    pub(super) fn record(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        if !values.is_empty() {
            self.each_logger(|logger| logger.log_scalars(at, values))?;
        }
        for (name, media) in std::mem::take(&mut self.ctx.media) {
            self.each_logger(|logger| match &media {
                Media::Text(text) => logger.log_text(at, &name, text),
                Media::Image(image) => logger.log_image(at, &name, image),
                Media::Histogram(values) => logger.log_histogram(at, &name, values),
            })?;
        }
        self.ctx.metrics.age();
        self.ctx.timeline.lap(Activity::Logging);
        Ok(())
    }

    pub(super) fn flush_loggers(&mut self) -> Result<()> {
        self.each_logger(|logger| logger.flush())
    }

    pub(super) fn close_loggers(&mut self, status: Status) -> Result<()> {
        let closed = self.each_logger(|logger| logger.close(status));
        self.is_recording = false;
        closed
    }
}

impl Training<'_> {
    pub(super) fn write_summary(&self, status: serde_json::Value, reason: Option<String>) -> Result<()> {
        let Run { folder: Some(folder), is_recording: true, ctx, earlier_summary, .. } = &self.run else {
            return Ok(());
        };
        let Progress { global_step, epoch, .. } = ctx.progress;
        let earlier = earlier_summary.iter().filter(|summary| summary.global_step == global_step);
        let own = ctx.metrics.iter().map(|(name, value)| (name.to_owned(), Some(value)));
        let metrics = earlier.flat_map(|summary| summary.metrics.clone()).chain(own).collect();
        folder.write_summary(&Summary {
            status,
            reason,
            global_step,
            epoch,
            validated_at: self.validated_at,
            metrics,
        })
    }
}
