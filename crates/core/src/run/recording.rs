//! Passes what was logged to the loggers and to `summary.json`.

use std::collections::BTreeSet;

use super::Run;
use super::folder::Summary;
use crate::error::{Result, guard_hook};
use crate::logger::{Image, RunInfo, Stamp, Status};
use crate::{Activity, Logger};

pub(crate) enum Media {
    Text(String),
    Image(Image),
    Histogram(Vec<f32>),
}

impl Run<'_> {
    /// Calls every logger even if one fails, and returns the first error.
    fn each_logger(&mut self, mut call: impl FnMut(&mut dyn Logger) -> anyhow::Result<()>) -> Result<()> {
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

    /// Takes the folder over for a `fit` that starts or resumes at the present step.
    pub(super) fn begin_recording_fit(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        if let Some(earlier) = folder.read_config().filter(|_| self.ctx.progress.global_step > 0) {
            warn_of_changes(&earlier, &self.trainer.config().collect());
        }
        folder.write_config(&self.trainer.config_toml())?;
        self.open_loggers()?;
        let (step, values) = (self.ctx.progress.global_step, self.trainer.hyperparameters());
        self.each_logger(|logger| logger.rewind(step).and_then(|()| logger.log_hyperparameters(&values)))?;
        self.write_summary("running".into(), None)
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

    pub(super) fn write_summary(&self, status: serde_json::Value, reason: Option<String>) -> Result<()> {
        let (Some(folder), true) = (&self.folder, self.is_recording) else { return Ok(()) };
        folder.write_summary(&Summary {
            status,
            reason,
            global_step: self.ctx.progress.global_step,
            epoch: self.ctx.progress.epoch,
            metrics: self.ctx.metrics.iter().map(|(name, value)| (name.to_owned(), Some(value))).collect(),
        })
    }
}

/// A resumed run that has lost a flag should not go on in silence.
fn warn_of_changes(earlier: &toml::Table, now: &toml::Table) {
    /// The beginnings of the options that say how long or where to train, and not what.
    const EXPECTED: [&str; 12] = [
        "max_",
        "min_",
        "stop_after",
        "accelerator",
        "devices",
        "num_nodes",
        "strategy",
        "collective_",
        "log_",
        "checkpoint_",
        "enable_",
        "default_root_dir",
    ];
    let names: BTreeSet<_> = earlier.keys().chain(now.keys()).collect();
    for name in names.into_iter().filter(|name| !EXPECTED.iter().any(|start| name.starts_with(start))) {
        let [before, after] =
            [earlier, now].map(|table| table.get(name).map_or("unset".to_owned(), toml::Value::to_string));
        if before != after {
            tracing::warn!("resuming with {name} = {after}, though the run had {before}");
        }
    }
}
