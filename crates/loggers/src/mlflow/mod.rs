//! MLflow's tracking server.

mod client;
mod credentials;
mod environment;
mod limits;
mod queue;
mod redirect;
mod run;
mod run_id_file;
mod worker;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use fulmen_core::Error;
use fulmen_core::logger::{Image, Logger, RunInfo, Stamp, Status};

use self::client::Client;
use self::environment::Environment;
use self::queue::{Content, Message, Queue, Scalars};
use self::run::{Experiment, RunSettings};
use self::run_id_file::RunIdFile;
use crate::encode::{plain_text, unix_time};
use crate::environment::{is_first_folder, variable};
use crate::opened;

/// MLflow's own client, too, uses `MLFLOW_RUN_ID` once in a process.
static FIRST_FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Sends hyper-parameters, metrics, text and images to an MLflow tracking server.
///
/// A background thread sends, and retries while the server is unavailable, so no call waits for the network
/// except `close`, for at most [`close_timeout`](Self::close_timeout). What the server refuses, and what does
/// not fit in a queue of 64 MiB, is dropped with a warning.
///
/// The run folder's `mlflow.json` names the MLflow run, which a resume continues. MLflow cannot delete
/// metrics, so a step that runs again after a kill may be there twice.
///
/// ```
/// # use fulmen_loggers::MlflowLogger;
/// let logger = MlflowLogger::new("http://127.0.0.1:5000")?.experiment("digits").tag("model", "cnn");
/// # anyhow::Ok(())
/// ```
#[derive(Debug)]
pub struct MlflowLogger {
    client: Client,
    settings: RunSettings,
    close_timeout: Duration,
    /// Logged by `open`, so that only rank 0 prints them.
    warnings: Vec<String>,
    queue: Option<Arc<Queue>>,
}

impl MlflowLogger {
    /// A logger for the server at `uri`, which starts with `http://` or `https://`.
    ///
    /// Like MLflow's own client, it reads `MLFLOW_` followed by `EXPERIMENT_NAME`, `EXPERIMENT_ID`,
    /// `RUN_ID`, `RUN_CONTEXT`, `WORKSPACE`, `HTTP_REQUEST_TIMEOUT` and `ALLOW_HTTP_REDIRECTS`, and
    /// `MLFLOW_TRACKING_` followed by `USERNAME`, `PASSWORD`, `TOKEN`, `INSECURE_TLS`,
    /// `SERVER_CERT_PATH` and `CLIENT_CERT_PATH`. Credentials never follow a redirect to another server.
    pub fn new(uri: &str) -> Result<Self, Error> {
        let environment = Environment::read(variable);
        Ok(Self {
            client: Client::new(uri, &environment, variable).map_err(Error::Config)?,
            settings: environment.settings,
            close_timeout: Duration::from_secs(5),
            warnings: environment.warnings,
            queue: None,
        })
    }

    /// A logger for the server at `MLFLOW_TRACKING_URI`.
    pub fn from_env() -> Result<Self, Error> {
        let unset = || Error::Config("MLFLOW_TRACKING_URI is not set; set it to the server's address".into());
        Self::new(&variable("MLFLOW_TRACKING_URI").ok_or_else(unset)?)
    }

    /// Puts new runs in this experiment, and creates it if need be. Otherwise they go in `Default`.
    pub fn experiment(mut self, name: impl Into<String>) -> Self {
        self.settings.experiment = Experiment::Named(name.into());
        self
    }

    /// Names new runs, and the one in `MLFLOW_RUN_ID`. Otherwise new runs take the run folder's name.
    pub fn run_name(mut self, name: impl Into<String>) -> Self {
        self.settings.run = Some(name.into());
        self
    }

    /// Sets a tag on the run.
    pub fn tag(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.tags.insert(name.into(), value.into());
        self
    }

    /// How long the end of a run waits for the server to take what is queued; 5 seconds by default.
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.close_timeout = timeout;
        self
    }

    fn send(&mut self, message: Message) -> Result<()> {
        opened(&mut self.queue)?.push(message);
        Ok(())
    }

    fn abandon(&mut self) {
        if let Some(queue) = self.queue.take() {
            queue.abandon();
        }
    }
}

impl Logger for MlflowLogger {
    fn open(&mut self, run: &RunInfo) -> Result<()> {
        self.abandon();
        let queue = Arc::new(Queue::default());
        for warning in self.warnings.drain(..) {
            tracing::warn!("{warning}");
        }
        let (client, mut settings, run_id_file) =
            (self.client.clone(), self.settings.clone(), RunIdFile::open(&run.dir)?);
        settings.run_id = settings.run_id.filter(|_| is_first_folder(&FIRST_FOLDER, &run.dir));
        let shared = Arc::clone(&queue);
        let work = move || worker::send_all(&shared, &client, &settings, &run_id_file);
        thread::Builder::new().name("fulmen-mlflow".into()).spawn(work)?;
        self.queue = Some(queue);
        Ok(())
    }

    fn rewind(&mut self, step: u64) -> Result<()> {
        if step == 0 { Ok(()) } else { self.send(Message::Resumed(step)) }
    }

    fn log_hyperparameters(&mut self, values: &BTreeMap<String, serde_json::Value>) -> Result<()> {
        self.send(Message::Params(
            values.iter().map(|(name, value)| (name.clone(), plain_text(value))).collect(),
        ))
    }

    fn log_scalars(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        self.send(Message::Scalars(Scalars { step: at.step, time: now(), values: values.to_vec() }))
    }

    fn log_text(&mut self, at: Stamp, name: &str, text: &str) -> Result<()> {
        self.send(Message::Artifact { step: at.step, name: name.into(), content: Content::Text(text.into()) })
    }

    fn log_image(&mut self, at: Stamp, name: &str, image: &Image) -> Result<()> {
        self.send(Message::Artifact {
            step: at.step,
            name: name.into(),
            content: Content::Image(image.clone()),
        })
    }

    fn close(&mut self, status: Status) -> Result<()> {
        if self.queue.as_ref().is_some_and(|queue| !queue.finish(status, self.close_timeout)) {
            tracing::warn!(
                "the MLflow server at {} has not taken the rest of this run within {:?}, so it is dropped",
                self.client.uri(),
                self.close_timeout
            );
        }
        self.abandon();
        Ok(())
    }
}

impl Drop for MlflowLogger {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// MLflow's timestamps are in milliseconds.
fn now() -> u64 {
    unix_time().as_millis() as u64
}
