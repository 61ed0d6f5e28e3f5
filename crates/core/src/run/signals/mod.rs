//! Notes the signals that stop a run while a `fit` runs, and then gives them back.
//!
//! This calls the system itself because the signal crates cannot restore a default action, and a
//! program must still die on Ctrl-C after its `fit` has returned.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

#[cfg(unix)]
use unix::Handlers;
#[cfg(windows)]
use windows::Handlers;

/// The number of signals so far, above a low byte that holds the latest one.
static RECEIVED: AtomicU64 = AtomicU64::new(0);
/// How many runs are listening.
static LISTENING: Mutex<(usize, Option<Handlers>)> = Mutex::new((0, None));

extern "C" fn note(signal: i32) {
    RECEIVED.update(Ordering::SeqCst, Ordering::SeqCst, |old| (old | 0xff) + 1 + signal as u64);
}

pub(super) struct Signals {
    received_before: u64,
}

impl Signals {
    pub(super) fn listen() -> Self {
        let received_before = RECEIVED.load(Ordering::SeqCst);
        let (runs, handlers) = &mut *LISTENING.lock().unwrap_or_else(PoisonError::into_inner);
        handlers.get_or_insert_with(Handlers::install);
        *runs += 1;
        Self { received_before }
    }

    /// The latest signal since this run began to listen.
    pub(super) fn received(&self) -> Option<i32> {
        let received = RECEIVED.load(Ordering::SeqCst);
        (received != self.received_before).then_some((received & 0xff) as i32)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let (runs, handlers) = &mut *LISTENING.lock().unwrap_or_else(PoisonError::into_inner);
        *runs -= 1;
        handlers.take_if(|_| *runs == 0);
    }
}
