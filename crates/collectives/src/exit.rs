//! Work to do when the process or a thread exits, whether or not destructors ran.
#![allow(unsafe_code)]

use std::{
    mem, process,
    sync::{Mutex, Once, PoisonError},
    thread::{self, JoinHandle},
    time::Duration,
};

/// A hook, with the process that registered it.
type Hook = (u32, Box<dyn FnOnce() + Send>);

static HOOKS: Mutex<Vec<Hook>> = Mutex::new(Vec::new());

/// Runs `hook` when `main` returns or, except on Windows, `process::exit` is called. Later hooks run first.
pub(crate) fn at_exit(hook: impl FnOnce() + Send + 'static) {
    static REGISTER: Once = Once::new();
    // SAFETY: `run_hooks` takes no arguments and, being `extern "C"`, cannot unwind into the C library.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(run_hooks) });
    HOOKS.lock().unwrap_or_else(PoisonError::into_inner).push((process::id(), Box::new(hook)));
}

extern "C" fn run_hooks() {
    let hooks = mem::take(&mut *HOOKS.lock().unwrap_or_else(PoisonError::into_inner));
    for (owner, hook) in hooks.into_iter().rev() {
        // A fork of a rank inherits its hooks, but its exit must not mark the rank as gone.
        if owner == process::id() && !has_ended_threads() {
            hook();
        }
    }
}

/// Whether the process is ending and its other threads are gone. Windows drops the main thread's thread-locals
/// only then, when a lock may be held for good and no thread can be joined.
pub(crate) fn has_ended_threads() -> bool {
    cfg_select! {
        windows => {
            #[link(name = "ntdll")]
            unsafe extern "system" {
                safe fn RtlDllShutdownInProgress() -> u8;
            }
            RtlDllShutdownInProgress() != 0
        }
        _ => { false }
    }
}

/// Waits until a thread has done its work. On Windows a thread cannot exit while another drops its thread-locals, so
/// a join from there would never return.
pub(crate) fn await_thread(thread: JoinHandle<()>) {
    if cfg!(windows) {
        while !thread.is_finished() {
            thread::sleep(Duration::from_millis(1));
        }
    } else {
        _ = thread.join();
    }
}
