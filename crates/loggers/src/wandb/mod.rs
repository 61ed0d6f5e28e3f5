//! The offline runs of Weights & Biases.

mod framing;
mod media;
// A field and its number fit on one line, as they do in a `.proto` file.
#[rustfmt::skip]
mod proto;
mod records;
mod segment;
mod session;
mod settings;

use std::collections::BTreeMap;

use anyhow::Result;
use fulmen_core::logger::{Image, Logger, RunInfo, Stamp, Status};

use self::media::Media;
use self::records::RESERVED_IN_CONFIG;
use self::session::Session;
use crate::encode::{json_number, plain_text};
use crate::environment::variable;
use crate::opened;

/// Writes scalars, hyper-parameters, text and images into the run's `wandb` folder, as an offline run of
/// Weights & Biases.
///
/// Upload it with `wandb sync RUN_FOLDER/wandb`. The run folder's `wandb.json` names the W&B run, which a
/// resume continues. The logger uses no network, and what it cannot write is dropped with a warning.
///
/// ```
/// # use fulmen_loggers::WandbLogger;
/// let logger = WandbLogger::new().project("digits").group("baselines").tag("cnn");
/// ```
#[derive(Debug)]
pub struct WandbLogger {
    settings: proto::Run,
    is_disabled: bool,
    session: Option<Session>,
}

impl WandbLogger {
    /// A logger that writes into the run folder.
    ///
    /// Like W&B's own client, it reads `WANDB_` followed by `PROJECT`, `ENTITY`, `NAME`, `RUN_GROUP`, `TAGS`,
    /// `JOB_TYPE`, `NOTES` and `RUN_ID`, and writes nothing if `WANDB_MODE` is `disabled`.
    pub fn new() -> Self {
        let is_disabled = variable("WANDB_MODE").is_some_and(|mode| mode == "disabled");
        Self { settings: settings::from_environment(), is_disabled, session: None }
    }

    /// Puts new runs in this project. Otherwise they go in `uncategorized`.
    pub fn project(mut self, name: impl Into<String>) -> Self {
        self.settings.project = name.into();
        self
    }

    /// Gives new runs to this team or user. Otherwise they go to the default of the account that syncs them.
    pub fn entity(mut self, name: impl Into<String>) -> Self {
        self.settings.entity = name.into();
        self
    }

    /// Names the run. Otherwise a new run takes the run folder's name.
    pub fn run_name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// Puts the run in this group.
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.settings.group = name.into();
        self
    }

    /// Adds a tag to the run.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.settings.tags.push(tag.into());
        self
    }

    fn record(&mut self, record: impl FnOnce(&mut Session)) -> Result<()> {
        if self.is_disabled { Ok(()) } else { opened(&mut self.session).map(record) }
    }
}

impl Default for WandbLogger {
    fn default() -> Self {
        Self::new()
    }
}

impl Logger for WandbLogger {
    fn open(&mut self, run: &RunInfo) -> Result<()> {
        self.session = None;
        if !self.is_disabled {
            settings::check(&self.settings)?;
            self.session = Some(Session::new(&run.dir, self.settings.clone()));
        }
        Ok(())
    }

    fn rewind(&mut self, step: u64) -> Result<()> {
        self.record(|session| session.start(step))
    }

    fn log_hyperparameters(&mut self, values: &BTreeMap<String, serde_json::Value>) -> Result<()> {
        let values =
            values.iter().map(|(name, value)| (records::key(name, RESERVED_IN_CONFIG), value.to_string()));
        self.record(|session| session.append(&[records::config(&values.collect())]))
    }

    fn log_scalars(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        self.record(|session| {
            for (name, value) in values {
                // W&B's JSON has `NaN` and `Infinity` without quotes.
                session.insert(at, name, plain_text(&json_number(*value)));
            }
        })
    }

    fn log_text(&mut self, at: Stamp, name: &str, text: &str) -> Result<()> {
        self.record(|session| session.insert_media(at, name, Ok(Media::text(at.step, text))))
    }

    fn log_image(&mut self, at: Stamp, name: &str, image: &Image) -> Result<()> {
        self.record(|session| session.insert_media(at, name, Media::image(at.step, image)))
    }

    fn flush(&mut self) -> Result<()> {
        self.session.iter_mut().for_each(Session::flush);
        Ok(())
    }

    fn close(&mut self, status: Status) -> Result<()> {
        if let Some(session) = self.session.take() {
            session.close(status);
        }
        Ok(())
    }
}
