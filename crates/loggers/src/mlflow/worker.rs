//! The thread that sends the queued messages to the server.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use fulmen_core::logger::Status;
use serde_json::{Value, json};

use super::client::{Client, Failure};
use super::limits::{self, MOST_METRICS, MOST_PARAMS_OR_TAGS};
use super::now;
use super::queue::{Content, Message, Next, Queue, Scalars};
use super::run::{Run, RunSettings};
use super::run_id_file::RunIdFile;
use crate::encode::{json_number, png};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// A request is dropped after this many retries on a server error, so that it does not block the others.
const MOST_SERVER_ERRORS: usize = 5;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) fn send_all(queue: &Queue, client: &Client, settings: &RunSettings, run_id_file: &RunIdFile) {
    let sender = RetryingClient { queue, client, warned: RefCell::default() };
    // Nothing can be sent without the run, so even server errors are retried without limit.
    let find_run = || match Run::find_or_create(client, settings, run_id_file) {
        Err(Failure::ServerError(reason)) => Err(Failure::Unavailable(reason)),
        outcome => outcome,
    };
    if let Some(run) = sender.retry("the run", find_run) {
        Worker { sender, run }.work(settings);
    }
    queue.abandon();
}

struct RetryingClient<'a> {
    queue: &'a Queue,
    client: &'a Client,
    warned: RefCell<BTreeSet<&'static str>>,
}

impl RetryingClient<'_> {
    /// Repeats a request while the server is unavailable. `None` means that it was refused or abandoned.
    fn retry<T>(&self, what: &'static str, request: impl Fn() -> Result<T, Failure>) -> Option<T> {
        let (uri, mut pause, mut server_errors) = (self.client.uri(), Duration::ZERO, 0);
        while self.queue.pause(pause) {
            match request() {
                Ok(answer) => return Some(answer),
                Err(Failure::Unavailable(reason)) => {
                    self.warn_once(
                        "away",
                        format!("cannot reach MLflow at {uri} ({reason}); will keep trying"),
                    );
                }
                Err(Failure::ServerError(_)) if server_errors < MOST_SERVER_ERRORS => server_errors += 1,
                Err(refusal) => {
                    self.warn_once(what, format!("MLflow at {uri} refused {what}: {refusal}"));
                    break;
                }
            }
            pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        }
        None
    }

    fn warn_once(&self, topic: &'static str, warning: String) {
        if self.warned.borrow_mut().insert(topic) {
            tracing::warn!("{warning}");
        }
    }
}

struct Worker<'a> {
    sender: RetryingClient<'a>,
    run: Run,
}

impl Worker<'_> {
    fn work(&mut self, settings: &RunSettings) {
        let tags: Vec<_> = settings.tags.iter().map(|(name, value)| pair(name, value)).collect();
        self.log_batches("tags", &tags, MOST_PARAMS_OR_TAGS);
        loop {
            match self.sender.queue.next() {
                Next::Send(messages) => self.send(messages),
                Next::End(status) => return self.end(status),
                Next::Abandon => return,
            }
        }
    }

    fn send(&mut self, messages: Vec<Message>) {
        let (mut metrics, mut artifacts) = (Vec::new(), Vec::new());
        for message in messages {
            match message {
                Message::Resumed(step) => {
                    self.log_batches("tags", &[pair("fulmen.resumed_from_step", &step.to_string())], 1);
                }
                Message::Params(params) => self.log_params(&params),
                Message::Scalars(scalars) => metrics.extend(entries(&scalars)),
                Message::Artifact { step, name, content } => artifacts.push((step, name, content)),
            }
            if metrics.len() >= MOST_METRICS {
                let whole_batches = metrics.len() - metrics.len() % MOST_METRICS;
                self.log_batches("metrics", metrics.drain(..whole_batches).as_slice(), MOST_METRICS);
            }
        }
        // Metrics go first, in case time runs out.
        self.log_batches("metrics", &metrics, MOST_METRICS);
        artifacts.into_iter().for_each(|(step, name, content)| self.upload(step, &name, content));
    }

    /// MLflow refuses a whole batch that changes a param, so a resume's changes become tags.
    fn log_params(&mut self, params: &[(String, String)]) {
        let (mut new, mut changed) = (Vec::new(), Vec::new());
        for (name, value) in params {
            match self.run.params.get(&limits::key(name)) {
                None => {
                    self.run.params.insert(limits::key(name), limits::value(value).to_owned());
                    new.push(pair(name, value));
                }
                Some(first) if first == limits::value(value) => {}
                Some(_) => changed.push(pair(&format!("fulmen.changed.{name}"), value)),
            }
        }
        self.log_batches("params", &new, MOST_PARAMS_OR_TAGS);
        self.log_batches("tags", &changed, MOST_PARAMS_OR_TAGS);
    }

    fn log_batches(&self, kind: &'static str, entries: &[Value], most: usize) {
        for batch in limits::batches(entries, most) {
            let request = json!({ "run_id": self.run.id, kind: batch });
            self.sender.retry(kind, || self.sender.client.post("runs/log-batch", &request));
        }
    }

    fn upload(&self, step: u64, name: &str, content: Content) {
        let Some(root) = &self.run.artifacts else {
            let warning =
                "MLflow gets no text or images, since its server does not serve this run's artifacts";
            return self.sender.warn_once("artifacts", warning.to_owned());
        };
        let (kind, extension, bytes) = match content {
            Content::Text(text) => ("text", "txt", Ok(text.into_bytes())),
            Content::Image(image) => ("images", "png", png(&image)),
        };
        let path = format!("{root}/{kind}/{}/step-{step:09}.{extension}", limits::folder(name));
        self.sender
            .retry(kind, || self.sender.client.upload(&path, bytes.as_ref().map_err(Failure::refused)?));
    }

    fn end(&self, status: Status) {
        let status = match status {
            Status::Completed => "FINISHED",
            Status::Interrupted => "KILLED",
            _ => "FAILED",
        };
        let request = json!({ "run_id": self.run.id, "status": status, "end_time": now() });
        self.sender.retry("the status", || self.sender.client.post("runs/update", &request));
    }
}

fn pair(name: &str, value: &str) -> Value {
    json!({ "key": limits::key(name), "value": limits::value(value) })
}

fn entries(scalars: &Scalars) -> impl Iterator<Item = Value> {
    scalars.values.iter().map(|(name, value)| {
        let (key, value) = (limits::key(name), json_number(*value));
        json!({ "key": key, "value": value, "timestamp": scalars.time, "step": scalars.step })
    })
}
