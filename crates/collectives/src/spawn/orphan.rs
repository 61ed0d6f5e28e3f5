//! Making sure that a spawned rank does not outlive its parent, whatever code it is in.
//!
//! Until a rank joins, none of our code runs in it, so the kernel ends it with a parent-death signal. After it
//! joins, a thread takes over, which gives the rank time to clean up. Only the main thread can cancel the
//! parent-death signal, but any thread can ignore it, which is why the signal is not `SIGKILL`.
#![allow(unsafe_code)]

use std::{
    io,
    os::unix::process::{CommandExt, parent_id},
    process::{self, Command},
    thread,
    time::Duration,
};

use crate::{Result, error::Attempt, transport::GRACE};

const CHECK_EVERY: Duration = Duration::from_millis(500);

/// Fatal by default, and of no common use.
fn parent_death_signal() -> libc::c_int {
    libc::SIGRTMAX() - 3
}

/// Arranges for the command's process to die with the calling thread, until it calls [`watch_parent`].
pub(super) fn tie_to_parent(command: &mut Command) {
    let (parent, signal) = (process::id(), parent_death_signal());
    // SAFETY: between fork and exec the closure only makes system calls, and does not allocate.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal, libc::SIG_DFL);
            if libc::prctl(libc::PR_SET_PDEATHSIG, signal as libc::c_ulong) != 0 {
                return Err(io::Error::last_os_error());
            }
            if parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
        });
    }
}

/// Starts a thread that ends this process a few seconds after its parent. It outlives the job.
pub(super) fn watch_parent() -> Result<()> {
    let parent = parent_id();
    let watch = move || {
        while parent_id() == parent {
            thread::sleep(CHECK_EVERY);
        }
        thread::sleep(GRACE);
        // SAFETY: `_exit` has no preconditions. Unlike `exit`, it cannot block on a lock that a stuck thread holds.
        unsafe { libc::_exit(1) }
    };
    thread::Builder::new().name("fulmen-orphan".to_owned()).spawn(watch).attempting("start a thread")?;
    // SAFETY: ignoring a signal installs no code.
    unsafe { libc::signal(parent_death_signal(), libc::SIG_IGN) };
    Ok(())
}
