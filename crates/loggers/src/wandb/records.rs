//! Builds the `Record` for each kind of value.

use std::collections::BTreeMap;
use std::time::Duration;

use fulmen_core::logger::{Stamp, Status};

use super::proto::*;
use crate::encode::unix_time;

/// The names that Lightning's logger uses. W&B's own `_step` cannot repeat, so it is not always the trainer's.
const STEP: &str = "trainer/global_step";
const EPOCH: &str = "epoch";
pub(super) const RESERVED_IN_CONFIG: &[&str] = &["", "_wandb"];
pub(super) const RESERVED_IN_HISTORY: &[&str] =
    &["", "_runtime", "_step", "_timestamp", "_wandb", STEP, EPOCH];

/// JSON texts by key.
pub(super) type Values = BTreeMap<String, String>;

/// A row of the run's history.
#[derive(Debug)]
pub(super) struct Row {
    pub(super) at: Stamp,
    pub(super) values: Values,
    /// The media files that the values refer to.
    pub(super) files: Vec<String>,
    runtime: Duration,
}

impl Row {
    pub(super) fn new(at: Stamp, runtime: Duration) -> Self {
        let values = [
            ("_step", at.step.to_string()),
            ("_timestamp", unix_time().as_secs_f64().to_string()),
            (STEP, at.step.to_string()),
            (EPOCH, at.epoch.to_string()),
        ];
        Self {
            at,
            values: values.map(|(key, value)| (key.to_owned(), value)).into(),
            files: Vec::new(),
            runtime,
        }
    }

    /// The history comes first, since a rewind cuts the file there. `wandb sync` derives no summary from it.
    pub(super) fn into_records(self) -> Vec<Record> {
        let history = Some(History {
            items: items(&self.values),
            step: Some(Step { number: self.at.step }),
            relative_time_ms: Some(self.runtime.as_millis() as u64),
        });
        let mut records = vec![Record { history, ..Record::default() }, summary(&self.values)];
        if !self.files.is_empty() {
            let files = self.files.into_iter().map(|path| FilesItem { path }).collect();
            records.push(Record { files: Some(Files { files }), ..Record::default() });
        }
        records
    }
}

/// `name`, with a leading `'` if it is reserved or could be taken for a reserved name that has one.
pub(super) fn key(name: &str, reserved: &[&str]) -> String {
    if reserved.contains(&name.trim_start_matches('\'')) { format!("'{name}") } else { name.to_owned() }
}

fn items(values: &Values) -> Vec<Item> {
    values.iter().map(|(key, value)| Item { key: key.clone(), value_json: value.clone() }).collect()
}

/// Creates the run or continues it, and makes the trainer's step the x axis of every chart.
pub(super) fn start(run: &Run, time: Duration) -> [Record; 3] {
    let start_time = Some(Timestamp { seconds: time.as_secs(), nanos: time.subsec_nanos() });
    let define = |metric| Record {
        metric: Some(Metric { options: Some(MetricOptions { defined: true }), ..metric }),
        ..Record::default()
    };
    [
        Record { run: Some(Run { start_time, resume: true, ..run.clone() }), ..Record::default() },
        define(Metric { name: STEP.to_owned(), ..Metric::default() }),
        define(Metric { glob_name: "*".to_owned(), step_metric: STEP.to_owned(), ..Metric::default() }),
    ]
}

pub(super) fn summary(values: &Values) -> Record {
    Record { summary: Some(Update { items: items(values) }), ..Record::default() }
}

pub(super) fn config(values: &Values) -> Record {
    Record { config: Some(Update { items: items(values) }), ..Record::default() }
}

pub(super) fn exit(status: Status, runtime: Duration) -> Record {
    let code = match status {
        Status::Completed => 0,
        // W&B's own client reports Ctrl-C this way.
        Status::Interrupted => 255,
        _ => 1,
    };
    Record {
        exit: Some(Exit { code, relative_time_ms: Some(runtime.as_millis() as u64) }),
        ..Record::default()
    }
}
