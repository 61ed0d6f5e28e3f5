//! MLflow's tracking server.

mod client;
mod limits;
mod outbox;
mod run;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use anyhow::Result;
use fulmen_core::Error;
use fulmen_core::logger::{Image, Logger, RunInfo, Stamp, Status};

use self::client::Client;
use self::outbox::{Content, Message, Outbox, Scalars};
use self::run::{Experiment, Naming};
use crate::encode::{plain_text, unix_time};
use crate::opened;

/// Sends hyper-parameters, metrics, text and images to an MLflow tracking server.
///
/// A background thread does the sending and retries while the server is away, so no call waits for
/// the network except `close`, for at most [`close_timeout`](Self::close_timeout). What the server
/// refuses, and what does not fit in a queue of 64 MiB, is dropped with a warning.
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
    naming: Naming,
    close_timeout: Duration,
    outbox: Option<Arc<Outbox>>,
}

impl MlflowLogger {
    /// A logger for the server at `uri`, which starts with `http://` or `https://`.
    ///
    /// Like MLflow's own client, it reads `MLFLOW_EXPERIMENT_NAME` and `MLFLOW_EXPERIMENT_ID`, and
    /// `MLFLOW_TRACKING_` followed by `USERNAME`, `PASSWORD`, `TOKEN`, `INSECURE_TLS`,
    /// `SERVER_CERT_PATH` and `CLIENT_CERT_PATH`.
    pub fn new(uri: &str) -> Result<Self, Error> {
        let experiment = variable("MLFLOW_EXPERIMENT_NAME").map(Experiment::Named);
        let experiment = experiment.or_else(|| variable("MLFLOW_EXPERIMENT_ID").map(Experiment::Id));
        Ok(Self {
            client: Client::new(uri, variable).map_err(Error::Config)?,
            naming: Naming { experiment, run: None, tags: BTreeMap::new() },
            close_timeout: Duration::from_secs(5),
            outbox: None,
        })
    }

    /// A logger for the server at `MLFLOW_TRACKING_URI`.
    pub fn from_env() -> Result<Self, Error> {
        let unset = || Error::Config("MLFLOW_TRACKING_URI is not set; set it to the server's address".into());
        Self::new(&variable("MLFLOW_TRACKING_URI").ok_or_else(unset)?)
    }

    /// Puts new runs in this experiment, and creates it if need be. Otherwise they go in `Default`.
    pub fn experiment(mut self, name: impl Into<String>) -> Self {
        self.naming.experiment = Some(Experiment::Named(name.into()));
        self
    }

    /// Names new runs. Otherwise they take the run folder's name.
    pub fn run_name(mut self, name: impl Into<String>) -> Self {
        self.naming.run = Some(name.into());
        self
    }

    /// Sets a tag on the run.
    pub fn tag(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.naming.tags.insert(name.into(), value.into());
        self
    }

    /// How long the end of a run waits for the server to take what is queued; 5 seconds by default.
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.close_timeout = timeout;
        self
    }

    fn send(&mut self, message: Message) -> Result<()> {
        opened(&mut self.outbox)?.push(message);
        Ok(())
    }

    fn abandon(&mut self) {
        if let Some(outbox) = self.outbox.take() {
            outbox.abandon();
        }
    }
}

impl Logger for MlflowLogger {
    fn open(&mut self, run: &RunInfo) -> Result<()> {
        self.abandon();
        let outbox = Arc::new(Outbox::default());
        let (client, naming, dir) = (self.client.clone(), self.naming.clone(), run.dir.clone());
        let shared = Arc::clone(&outbox);
        let work = move || worker::deliver(&shared, &client, &naming, &dir);
        thread::Builder::new().name("fulmen-mlflow".into()).spawn(work)?;
        self.outbox = Some(outbox);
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
        if self.outbox.as_ref().is_some_and(|outbox| !outbox.finish(status, self.close_timeout)) {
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

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// MLflow's timestamps are in milliseconds.
fn now() -> u64 {
    unix_time().as_millis() as u64
}
