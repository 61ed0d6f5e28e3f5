//! The thread that empties the outbox into the server.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use fulmen_core::logger::Status;
use serde_json::{Value, json};

use super::client::{Client, Failure};
use super::limits::{self, MOST_METRICS, MOST_PARAMS_OR_TAGS};
use super::now;
use super::outbox::{Content, Message, Next, Outbox, Scalars};
use super::pointer::Pointer;
use super::run::{Naming, Run};
use crate::encode::{json_number, png};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Past this, a request that the server fails at is dropped, so that it does not hold up the others.
const MOST_FAULTS: usize = 5;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) fn deliver(outbox: &Outbox, client: &Client, naming: &Naming, pointer: &Pointer) {
    let courier = Courier { outbox, client, warned: RefCell::default() };
    // Nothing can be sent without the run, so it is worth any number of tries.
    let find_run = || match Run::find_or_create(client, naming, pointer) {
        Err(Failure::Faulty(reason)) => Err(Failure::Away(reason)),
        outcome => outcome,
    };
    if let Some(run) = courier.insist("the run", find_run) {
        Worker { courier, run }.work(naming);
    }
    outbox.abandon();
}

struct Courier<'a> {
    outbox: &'a Outbox,
    client: &'a Client,
    warned: RefCell<BTreeSet<&'static str>>,
}

impl Courier<'_> {
    /// Repeats a request while the server is away. `None` means that it was refused or abandoned.
    fn insist<T>(&self, what: &'static str, request: impl Fn() -> Result<T, Failure>) -> Option<T> {
        let (uri, mut pause, mut faults) = (self.client.uri(), Duration::ZERO, 0);
        while self.outbox.pause(pause) {
            match request() {
                Ok(answer) => return Some(answer),
                Err(Failure::Away(reason)) => {
                    self.warn_once(
                        "away",
                        format!("cannot reach MLflow at {uri} ({reason}); will keep trying"),
                    );
                }
                Err(Failure::Faulty(_)) if faults < MOST_FAULTS => faults += 1,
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
    courier: Courier<'a>,
    run: Run,
}

impl Worker<'_> {
    fn work(&mut self, naming: &Naming) {
        let tags: Vec<_> = naming.tags.iter().map(|(name, value)| pair(name, value)).collect();
        self.log_batches("tags", &tags, MOST_PARAMS_OR_TAGS);
        loop {
            match self.courier.outbox.next() {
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
            self.courier.insist(kind, || self.courier.client.post("runs/log-batch", &request));
        }
    }

    fn upload(&self, step: u64, name: &str, content: Content) {
        let Some(root) = &self.run.artifacts else {
            let warning =
                "MLflow gets no text or images, since its server does not serve this run's artifacts";
            return self.courier.warn_once("artifacts", warning.to_owned());
        };
        let (kind, extension, bytes) = match content {
            Content::Text(text) => ("text", "txt", Ok(text.into_bytes())),
            Content::Image(image) => ("images", "png", png(&image)),
        };
        let path = format!("{root}/{kind}/{}/step-{step:09}.{extension}", limits::folder(name));
        self.courier
            .insist(kind, || self.courier.client.upload(&path, bytes.as_ref().map_err(Failure::refused)?));
    }

    fn end(&self, status: Status) {
        let status = match status {
            Status::Completed => "FINISHED",
            Status::Interrupted => "KILLED",
            _ => "FAILED",
        };
        let request = json!({ "run_id": self.run.id, "status": status, "end_time": now() });
        self.courier.insist("the status", || self.courier.client.post("runs/update", &request));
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
