//! Notes SIGTERM, SIGINT, SIGHUP and SIGUSR1 while a `fit` runs, and then gives them back.
//!
//! This calls `sigaction` itself because the signal crates cannot restore a default action, and a
//! program must still die on Ctrl-C after its `fit` has returned.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

const SIGNALS: [libc::c_int; 4] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGUSR1];

/// The number of signals so far, above a low byte that holds the latest one.
static RECEIVED: AtomicU64 = AtomicU64::new(0);
/// How many runs are listening, and the actions that were in place before the first.
static LISTENING: Mutex<(usize, Vec<libc::sigaction>)> = Mutex::new((0, Vec::new()));

extern "C" fn note(signal: libc::c_int) {
    RECEIVED.update(Ordering::SeqCst, Ordering::SeqCst, |old| (old | 0xff) + 1 + signal as u64);
}

pub(super) struct Signals {
    received_before: u64,
}

impl Signals {
    pub(super) fn listen() -> Self {
        let received_before = RECEIVED.load(Ordering::SeqCst);
        let (runs, previous) = &mut *LISTENING.lock().unwrap_or_else(PoisonError::into_inner);
        if *runs == 0 {
            *previous = SIGNALS.map(install).to_vec();
        }
        *runs += 1;
        Self { received_before }
    }

    /// The latest signal since this run began to listen.
    pub(super) fn received(&self) -> Option<i32> {
        let received = RECEIVED.load(Ordering::SeqCst);
        (received != self.received_before).then_some((received & 0xff) as i32)
    }
}

fn install(signal: libc::c_int) -> libc::sigaction {
    // The first SIGINT puts the default action back, so the second one stops the process at once.
    let once = if signal == libc::SIGINT { libc::SA_RESETHAND } else { 0 };
    // SAFETY: all zeros is a valid `sigaction`, the pointers are null or to live values, and `note` only
    // touches an atomic, which a handler may do.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = (mem::zeroed(), mem::zeroed());
        action.sa_sigaction = note as *const () as libc::sighandler_t;
        action.sa_flags = libc::SA_RESTART | once;
        libc::sigaction(signal, ptr::null(), &mut previous);
        // `nohup` ignores SIGHUP, so that the run outlives its terminal.
        if signal != libc::SIGHUP || previous.sa_sigaction != libc::SIG_IGN {
            libc::sigaction(signal, &action, ptr::null_mut());
        }
        previous
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let (runs, previous) = &mut *LISTENING.lock().unwrap_or_else(PoisonError::into_inner);
        *runs -= 1;
        if *runs == 0 {
            for (signal, action) in SIGNALS.into_iter().zip(previous) {
                // SAFETY: `action` is what the kernel reported for this signal.
                unsafe { libc::sigaction(signal, action, ptr::null_mut()) };
            }
        }
    }
}
