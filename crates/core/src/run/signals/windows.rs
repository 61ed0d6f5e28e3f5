//! Console events, under Unix's numbers: Ctrl-C and Ctrl-Break count as SIGINT, and a closed window as SIGHUP.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use windows_sys::Win32::System::Console::{
    CTRL_BREAK_EVENT, CTRL_C_EVENT, CTRL_CLOSE_EVENT, SetConsoleCtrlHandler,
};
use windows_sys::core::BOOL;

use super::note;

const SIGHUP: i32 = 1;
const SIGINT: i32 = 2;

static IS_LISTENING: AtomicBool = AtomicBool::new(false);
static WAS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Dropping it makes the handler pass all events on. Removing that would wait for a call in progress.
pub(super) struct Handlers;

impl Handlers {
    pub(super) fn install() -> Self {
        static REGISTER: Once = Once::new();
        WAS_INTERRUPTED.store(false, SeqCst);
        IS_LISTENING.store(true, SeqCst);
        // SAFETY: `handle` has the signature of a handler, and lives as long as the process.
        REGISTER.call_once(|| _ = unsafe { SetConsoleCtrlHandler(Some(handle), true.into()) });
        Self
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        IS_LISTENING.store(false, SeqCst);
    }
}

/// Runs on a thread of its own. An event that it does not handle ends the process.
extern "system" fn handle(event: u32) -> BOOL {
    match event {
        _ if !IS_LISTENING.load(SeqCst) => false.into(),
        CTRL_C_EVENT | CTRL_BREAK_EVENT if !WAS_INTERRUPTED.swap(true, SeqCst) => {
            note(SIGINT);
            true.into()
        }
        CTRL_CLOSE_EVENT => {
            note(SIGHUP);
            // Windows ends the process when this returns, or else after about five seconds.
            loop {
                thread::park();
            }
        }
        _ => false.into(),
    }
}
