//! Until a rank joins, none of our code runs in it, so a parent-death signal ends it. Linux's kernel sends that, and
//! elsewhere a shell does. After the rank joins, a thread takes over, which gives it time to clean up. Only the main
//! thread can cancel the kernel's signal, but any thread can ignore it, which is why the signal is not `SIGKILL`.
#![allow(unsafe_code)]

use std::{
    io::{self, Write},
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::process::{CommandExt, parent_id},
    },
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use crate::{Result, error::Attempt, transport::GRACE};

const CHECK_EVERY: Duration = Duration::from_millis(500);

/// Fatal by default, and of no common use.
fn parent_death_signal() -> libc::c_int {
    cfg_select! {
        target_os = "linux" => { libc::SIGRTMAX() - 3 }
        _ => { libc::SIGVTALRM }
    }
}

/// The shell that signals a rank when this process ends, unless the kernel does.
pub(in crate::spawn) struct Guard(Option<Child>);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|shell| _ = shell.kill().and_then(|()| shell.wait()));
    }
}

/// Starts a process that dies with this one, until it calls [`watch_parent`].
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(in crate::spawn) fn spawn_guarded(
    command: &mut Command,
    is_portable: bool,
) -> io::Result<(Child, Guard)> {
    #[cfg(target_os = "linux")]
    if !is_portable {
        tie_to_parent(command);
        return Ok((command.spawn()?, Guard(None)));
    }
    let signal = parent_death_signal();
    // The second `read` returns when this process's end of the pipe closes, which any kind of death does.
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &format!("read rank && {{ read _; kill -{signal} $rank; }}")]);
    // In a process group of its own, Ctrl-C does not reach it.
    shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    let shell = shell.spawn().map_err(|cause| io::Error::other(format!("/bin/sh: {cause}")))?;
    let pipe = shell.stdin.as_ref().expect("it is piped").as_raw_fd();
    let guard = Guard(Some(shell));
    // The rank gives its id itself, so that it never runs unguarded.
    // SAFETY: between fork and exec the closure only makes system calls, and does not allocate. The guard keeps the
    // pipe open.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal, libc::SIG_DFL);
            let mut line = [0; 11];
            writeln!(&mut line[..], "{:10}", std::process::id())?;
            Ok(rustix::io::write(BorrowedFd::borrow_raw(pipe), &line).map(drop)?)
        });
    }
    Ok((command.spawn()?, guard))
}

/// Arranges for the command's process to die with the calling thread.
#[cfg(target_os = "linux")]
fn tie_to_parent(command: &mut Command) {
    let (parent, signal) = (std::process::id(), parent_death_signal());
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
pub(in crate::spawn) fn watch_parent() -> Result<()> {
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
