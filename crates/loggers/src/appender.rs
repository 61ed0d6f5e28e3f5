//! Buffered appending that never leaves a record in memory for long.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::files::cannot;

const MOST_BUFFERED: usize = 64 << 10;
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// Appends records to a file. A timer thread writes them out, since the next step may be hours away.
#[derive(Debug)]
pub(crate) struct Appender {
    path: PathBuf,
    buffer: Arc<Mutex<Buffer>>,
    /// Dropping this sender ends the timer thread.
    _timer: mpsc::Sender<()>,
}

#[derive(Debug)]
struct Buffer {
    /// `None` once it has been closed.
    file: Option<File>,
    bytes: Vec<u8>,
    /// Where the newest record starts in `bytes`, as long as none of it has been written.
    newest: Option<usize>,
}

impl Buffer {
    /// After an error, `bytes` holds just what is missing from the file, so a retry repeats nothing.
    fn write_out(&mut self) -> io::Result<()> {
        self.newest = None;
        while !self.bytes.is_empty() {
            let file =
                self.file.as_mut().ok_or_else(|| io::Error::other("an earlier error has closed it"))?;
            match file.write(&self.bytes) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => _ = self.bytes.drain(..written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn lock(buffer: &Mutex<Buffer>) -> MutexGuard<'_, Buffer> {
    buffer.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Appender {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(path).map_err(cannot("write", path))?;
        let buffer = Arc::new(Mutex::new(Buffer { file: Some(file), bytes: Vec::new(), newest: None }));
        let (timer, dropped) = mpsc::channel();
        let shared = Arc::clone(&buffer);
        thread::Builder::new().name("fulmen-log".into()).spawn(move || {
            while dropped.recv_timeout(LONGEST_WAIT) == Err(RecvTimeoutError::Timeout) {
                // If the error persists, the next `flush` meets it again and reports it.
                _ = lock(&shared).write_out();
            }
        })?;
        Ok(Self { path: path.to_owned(), buffer, _timer: timer })
    }

    pub(crate) fn append(&mut self, record: &[u8]) -> Result<()> {
        let mut buffer = lock(&self.buffer);
        if buffer.bytes.len() >= MOST_BUFFERED {
            buffer.write_out().map_err(cannot("write", &self.path))?;
        }
        buffer.newest = Some(buffer.bytes.len());
        buffer.bytes.extend_from_slice(record);
        Ok(())
    }

    /// Puts `record` in place of the newest one, or returns false if that has reached the file.
    pub(crate) fn amend(&mut self, record: &[u8]) -> bool {
        let mut buffer = lock(&self.buffer);
        let Some(start) = buffer.newest else { return false };
        buffer.bytes.truncate(start);
        buffer.bytes.extend_from_slice(record);
        true
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        lock(&self.buffer).write_out().map_err(cannot("write", &self.path))
    }

    /// Lets `replace` put another file at the path, and goes on with that. Not every file system of Windows
    /// replaces an open file.
    pub(crate) fn while_closed<T>(&mut self, replace: impl FnOnce() -> Result<T>) -> Result<T> {
        self.flush()?;
        lock(&self.buffer).file = None;
        let outcome = replace();
        let reopened = Self::open(&self.path).map(|reopened| *self = reopened);
        outcome.and_then(|value| reopened.map(|()| value))
    }
}

impl Drop for Appender {
    fn drop(&mut self) {
        _ = self.flush();
    }
}
