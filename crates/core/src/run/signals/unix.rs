//! SIGTERM, SIGINT, SIGHUP and SIGUSR1.
#![allow(unsafe_code)]

use std::{mem, ptr};

use super::note;

const SIGNALS: [libc::c_int; 4] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGUSR1];

/// Dropping it restores the actions that were in place before.
pub(super) struct Handlers([libc::sigaction; SIGNALS.len()]);

impl Handlers {
    pub(super) fn install() -> Self {
        Self(SIGNALS.map(install))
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

impl Drop for Handlers {
    fn drop(&mut self) {
        for (signal, action) in SIGNALS.into_iter().zip(&self.0) {
            // SAFETY: `action` is what the kernel reported for this signal.
            unsafe { libc::sigaction(signal, action, ptr::null_mut()) };
        }
    }
}
