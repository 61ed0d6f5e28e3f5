//! A logger's state between `open` and `close`, which turns every failure to write into a warning.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use fulmen_core::logger::{Stamp, Status};

use super::media::Media;
use super::proto::{Record, Run};
use super::records::{self, RESERVED_IN_HISTORY, Row};
use super::segment::Segment;
use super::settings;

#[derive(Debug)]
pub(super) struct Session {
    dir: PathBuf,
    settings: Run,
    opened_at: Instant,
    /// It starts at the first use, since a rewind may come before. A start that has failed is not repeated,
    /// as each reads the whole run.
    segment: Option<Segment>,
    has_started: bool,
    /// W&B takes one row for a step, so a step's values wait here for the rest.
    row: Option<Row>,
    has_warned: bool,
}

impl Session {
    pub(super) fn new(dir: &Path, settings: Run) -> Self {
        let (dir, opened_at) = (dir.to_owned(), Instant::now());
        Self { dir, settings, opened_at, segment: None, has_started: false, row: None, has_warned: false }
    }

    /// Starts a segment that follows `last_step`.
    pub(super) fn start(&mut self, last_step: u64) {
        self.flush();
        (self.segment, self.has_started) = (None, true);
        let run = settings::resolve(&self.settings, &self.dir);
        let segment = run.and_then(|run| Segment::start(&self.dir.join("wandb"), &run, last_step));
        self.segment = self.or_warn(segment);
    }

    pub(super) fn append(&mut self, records: &[Record]) {
        self.write(|segment| segment.append(records));
    }

    pub(super) fn insert(&mut self, at: Stamp, name: &str, json: String) -> &mut Row {
        let key = records::key(name, RESERVED_IN_HISTORY);
        if self.row.as_ref().is_some_and(|row| row.at.step != at.step || row.values.contains_key(&key)) {
            self.end_row();
        }
        let row = self.row.get_or_insert_with(|| Row::new(at, self.opened_at.elapsed()));
        row.values.insert(key, json);
        row
    }

    pub(super) fn insert_media(&mut self, at: Stamp, name: &str, media: Result<Media>) {
        if let Some(media) = self.or_warn(media)
            && self.write(|segment| media.save(&segment.files())).is_some()
        {
            self.insert(at, name, media.value.to_string()).files.push(media.path);
        }
    }

    pub(super) fn flush(&mut self) {
        self.end_row();
        if self.has_started {
            self.write(Segment::flush);
        }
    }

    pub(super) fn close(mut self, status: Status) {
        self.end_row();
        if self.has_started {
            self.append(&[records::exit(status, self.opened_at.elapsed())]);
        }
    }

    fn end_row(&mut self) {
        if let Some(row) = self.row.take() {
            self.append(&row.into_records());
        }
    }

    fn write(&mut self, write: impl FnOnce(&mut Segment) -> Result<()>) -> Option<()> {
        if !self.has_started {
            self.start(u64::MAX);
        }
        let outcome = write(self.segment.as_mut()?);
        self.or_warn(outcome)
    }

    fn or_warn<T>(&mut self, outcome: Result<T>) -> Option<T> {
        if let Err(error) = &outcome
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("training goes on, but the W&B run may lack values: {error:#}");
        }
        outcome.ok()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.flush();
    }
}
