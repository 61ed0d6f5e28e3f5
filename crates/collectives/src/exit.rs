//! Work to do when the process exits, whether or not destructors ran.
#![allow(unsafe_code)]

use std::{
    mem, process,
    sync::{Mutex, Once, PoisonError},
};

/// A hook, with the process that registered it.
type Hook = (u32, Box<dyn FnOnce() + Send>);

static HOOKS: Mutex<Vec<Hook>> = Mutex::new(Vec::new());

/// Runs `hook` when `main` returns or `process::exit` is called. Later hooks run first.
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
        if owner == process::id() {
            hook();
        }
    }
}
