//! TensorBoard's event files.

mod events;
// A field and its number fit on one line, as they do in a `.proto` file.
#[rustfmt::skip]
mod proto;
mod records;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fulmen_core::logger::{Image, Logger, RunInfo, Stamp, Status};
use prost::Message;

use self::proto::Event;
use crate::appender::Appender;
use crate::encode::unix_time;
use crate::files::{cannot, truncate};
use crate::opened;

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".fulmen";

/// Writes scalars, text, images, histograms and hyper-parameters into the run's `tensorboard` folder.
///
/// View them with `tensorboard --logdir runs`. A rewind removes the later steps from the files, and
/// tells a TensorBoard that is already running to forget them.
#[derive(Debug, Default)]
pub struct TensorBoardLogger {
    session: Option<Session>,
}

/// Each `open` starts a new file, because a running TensorBoard never reads a file's old part again.
#[derive(Debug)]
struct Session {
    dir: PathBuf,
    file: PathBuf,
    out: Appender,
    has_hyperparameters: bool,
}

impl TensorBoardLogger {
    /// A logger that writes into the run folder.
    pub fn new() -> Self {
        Self::default()
    }

    fn write(&mut self, event: Event) -> Result<()> {
        opened(&mut self.session)?.out.append(&records::frame(&event.encode_to_vec()))
    }
}

impl Logger for TensorBoardLogger {
    fn open(&mut self, run: &RunInfo) -> Result<()> {
        self.session = None;
        let dir = run.dir.join("tensorboard");
        fs::create_dir_all(&dir).map_err(cannot("create", &dir))?;
        // TensorBoard reads files in the order of their names, whatever the clock has done.
        let after_others = event_files(&dir)?.last().map_or(0, |(time, _)| time.saturating_add(1));
        let time = unix_time().as_secs().max(after_others);
        let file = dir.join(format!("{PREFIX}{time:010}{SUFFIX}"));
        let out = Appender::open(&file)?;
        self.session = Some(Session { dir, file, out, has_hyperparameters: false });
        self.write(events::file_version())
    }

    fn rewind(&mut self, step: u64) -> Result<()> {
        let session = opened(&mut self.session)?;
        session.out.flush()?;
        for (_, path) in event_files(&session.dir)? {
            let is_later = |event: &[u8]| events::summary_step(event).is_some_and(|own| own > step);
            if let Some(offset) = records::find(&path, is_later).map_err(cannot("rewind", &path))? {
                truncate(&path, offset)?;
            }
        }
        // The session's own file may have been replaced.
        session.out = Appender::open(&session.file)?;
        self.write(events::restart(step.saturating_add(1)))
    }

    fn log_hyperparameters(&mut self, values: &BTreeMap<String, serde_json::Value>) -> Result<()> {
        opened(&mut self.session)?.has_hyperparameters = true;
        self.write(events::hyperparameters(values))
    }

    fn log_scalars(&mut self, at: Stamp, values: &[(String, f64)]) -> Result<()> {
        self.write(events::scalars(at.step, values))
    }

    fn log_text(&mut self, at: Stamp, name: &str, text: &str) -> Result<()> {
        self.write(events::text(at.step, name, text))
    }

    fn log_image(&mut self, at: Stamp, name: &str, image: &Image) -> Result<()> {
        self.write(events::image(at.step, name, image)?)
    }

    fn log_histogram(&mut self, at: Stamp, name: &str, values: &[f32]) -> Result<()> {
        events::histogram(at.step, name, values).map_or(Ok(()), |event| self.write(event))
    }

    fn flush(&mut self) -> Result<()> {
        self.session.as_mut().map_or(Ok(()), |session| session.out.flush())
    }

    fn close(&mut self, status: Status) -> Result<()> {
        let Some(mut session) = self.session.take() else { return Ok(()) };
        // TensorBoard keeps the first outcome that it reads, so one is written only when it is likely final.
        if session.has_hyperparameters && status != Status::Interrupted {
            session.out.append(&records::frame(&events::outcome(status).encode_to_vec()))?;
        }
        session.out.flush()
    }
}

/// This logger's files in `dir` with the times in their names, oldest first.
fn event_files(dir: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let time_of = |path: &Path| {
        path.file_name()?.to_str()?.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?.parse::<u64>().ok()
    };
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).map_err(cannot("list", dir))? {
        let path = entry.map_err(cannot("list", dir))?.path();
        files.extend(time_of(&path).map(|time| (time, path)));
    }
    files.sort();
    Ok(files)
}
