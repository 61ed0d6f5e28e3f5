//! A run's segments: one offline run folder for each `fit` or evaluation, all with the same id.
//!
//! `wandb sync` uploads them in the order of their start times, and skips those that it has marked as synced.

use std::fs;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use fulmen_core::internal::WholeFile;
use prost::Message;

use super::proto::{Record, Run};
use super::records::{self, Values};
use super::{framing, media};
use crate::appender::Appender;
use crate::encode::unix_time;
use crate::files::{cannot, open_if_present, truncate};

/// `wandb sync` skips a folder whose name does not start with `offline-`.
const PREFIX: &str = "offline-run-";

/// The segment that is being written.
#[derive(Debug)]
pub(super) struct Segment {
    log: PathBuf,
    out: Appender,
    /// The length that the log has once `out` is flushed.
    length: u64,
}

impl Segment {
    /// Removes the steps after `last_step` from the run's segments in `dir`, and adds a segment.
    pub(super) fn start(dir: &Path, run: &Run, last_step: u64) -> Result<Self> {
        fs::create_dir_all(dir).map_err(cannot("create", dir))?;
        // `wandb sync` sends a segment's summary in place of the run's, so each starts with the earlier values.
        let mut summary = Values::new();
        let mut millis = unix_time().as_millis() as u64;
        for earlier in start_times(dir, &run.id)? {
            if let Err(error) = rewind(&log_path(dir, &run.id, earlier), last_step, &mut summary) {
                tracing::warn!("W&B may get steps twice, or `wandb sync` may fail: {error:#}");
            }
            // The order holds whatever the clock has done.
            millis = millis.max(earlier.saturating_add(1));
        }
        let log = log_path(dir, &run.id, millis);
        fs::create_dir_all(files_of(&log)).map_err(cannot("create", &files_of(&log)))?;
        // One log without its first record makes `wandb sync` refuse all others, so the file appears whole.
        let mut head = framing::FILE_HEADER.to_vec();
        for record in
            records::start(run, Duration::from_millis(millis)).into_iter().chain([records::summary(&summary)])
        {
            framing::frame(&record.encode_to_vec(), 0, &mut head);
        }
        WholeFile::replace(&log, &head)?;
        Ok(Self { out: Appender::open(&log)?, log, length: head.len() as u64 })
    }

    pub(super) fn files(&self) -> PathBuf {
        files_of(&self.log)
    }

    /// Appends all of `records` or none, so the log stays readable if a full disk gets room again.
    pub(super) fn append(&mut self, records: &[Record]) -> Result<()> {
        let mut bytes = Vec::new();
        records.iter().for_each(|record| framing::frame(&record.encode_to_vec(), self.length, &mut bytes));
        self.out.append(&bytes)?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let flushed = self.out.flush();
        // A sync during the run has marked the segment as done, and the next would skip the rest of it.
        _ = fs::remove_file(self.log.with_extension("wandb.synced"));
        flushed
    }
}

fn log_path(dir: &Path, id: &str, millis: u64) -> PathBuf {
    dir.join(format!("{PREFIX}{millis}-{id}/run-{id}.wandb"))
}

fn files_of(log: &Path) -> PathBuf {
    log.with_file_name("files")
}

/// The times in the names of the run's segments, oldest first.
fn start_times(dir: &Path, id: &str) -> Result<Vec<u64>> {
    let time_of =
        |name: &str| name.strip_prefix(PREFIX)?.strip_suffix(id)?.strip_suffix('-')?.parse::<u64>().ok();
    let mut times = Vec::new();
    for entry in fs::read_dir(dir).map_err(cannot("list", dir))? {
        times.extend(entry.map_err(cannot("list", dir))?.file_name().to_str().and_then(time_of));
    }
    times.sort();
    Ok(times)
}

/// Cuts a log at its first row after `step`, or at an incomplete record, at which `wandb sync` would give up on
/// the run. Adds the rows that remain to `summary`.
fn rewind(log: &Path, step: u64, summary: &mut Values) -> Result<()> {
    let Some(file) = open_if_present(log)? else { return Ok(()) };
    let keep = |record: &[u8]| {
        let Some(row) = Record::decode(record).ok().and_then(|record| record.history) else { return true };
        let is_kept = row.step.is_none_or(|own| own.number <= step);
        if is_kept {
            summary.extend(row.items.into_iter().map(|item| (item.key, item.value_json)));
        }
        is_kept
    };
    let size = file.metadata().map_err(cannot("read", log))?.len();
    match framing::scan(BufReader::new(file), keep).map_err(cannot("read", log))? {
        // A power cut can leave a log empty.
        0 => fs::remove_file(log).map_err(cannot("remove", log))?,
        kept if kept < size => truncate(log, kept)?,
        _ => {}
    }
    media::remove_after(step, &files_of(log))
}
