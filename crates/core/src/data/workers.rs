//! Threads that load ahead, and last as long as their run.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::{io, thread};

type Job = Box<dyn FnOnce() + Send>;

/// The threads end once every clone is dropped. Nothing joins them: a stream may block for good.
#[derive(Clone)]
pub(super) struct Workers(Sender<Job>);

impl Workers {
    pub(super) fn spawn(name: &str, count: usize) -> io::Result<Self> {
        let (sender, receiver) = channel::<Job>();
        let receiver = Arc::new(Mutex::new(receiver));
        for index in 0..count {
            let receiver = Arc::clone(&receiver);
            let next_job = move || receiver.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
            let work = move || std::iter::from_fn(next_job).for_each(|job| job());
            thread::Builder::new().name(format!("{name}-{index}")).spawn(work)?;
        }
        Ok(Self(sender))
    }

    /// If the threads are gone the job is dropped, which its owner sees as a closed channel.
    pub(super) fn submit(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(job));
    }
}
