//! Starting and ending MPI, once per process.
//!
//! `MPI_Init` and `MPI_Finalize` wait for all ranks and have no timeout. They run on a thread of their own, which
//! the process can give up on.
#![allow(unsafe_code)]

use std::{
    sync::{
        Mutex, OnceLock, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use ::mpi::{Threading, environment, ffi};

use crate::{
    Error, Result,
    error::Attempt,
    exit::at_exit,
    stopwatch::{Stopwatch, TICK},
};

static EXIT_WAIT: Mutex<Duration> = Mutex::new(Duration::ZERO);

/// Sets how long this process, when it exits, waits for the others to do so too.
pub(super) fn set_exit_wait(wait: Duration) {
    *EXIT_WAIT.lock().unwrap_or_else(PoisonError::into_inner) = wait;
}

pub(super) fn initialize(timeout: Duration) -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    OUTCOME.get_or_init(|| if environment::is_initialized() { Ok(()) } else { start(timeout) }).clone()?;
    match environment::threading_support() {
        Threading::Multiple => Ok(()),
        level => Err(Error::Start(format!("MPI offers {level:?} threading; MPI_THREAD_MULTIPLE is needed"))),
    }
}

fn start(timeout: Duration) -> Result<()> {
    let (done, progress) = mpsc::channel();
    let (finalize, told_to_finalize) = mpsc::channel::<()>();
    let main_thread = move || {
        // The universe's destructor makes collective calls that a failed job could not complete.
        std::mem::forget(::mpi::initialize_with_threading(Threading::Multiple));
        _ = done.send(());
        if told_to_finalize.recv().is_ok() && !environment::is_finalized() {
            // SAFETY: this thread initialized MPI, and the process is exiting, so its jobs have ended.
            unsafe { ffi::MPI_Finalize() };
        }
    };
    thread::Builder::new().name("fulmen-mpi".to_owned()).spawn(main_thread).attempting("start a thread")?;
    receive(&progress, timeout)
        .map_err(|_| Error::Start(format!("not all ranks started MPI within {timeout:?}")))?;
    at_exit(move || {
        let wait = *EXIT_WAIT.lock().unwrap_or_else(PoisonError::into_inner);
        _ = finalize.send(());
        _ = receive(&progress, wait);
    });
    Ok(())
}

fn receive(progress: &Receiver<()>, timeout: Duration) -> Result<(), RecvTimeoutError> {
    let mut stopwatch = Stopwatch::start();
    loop {
        match progress.recv_timeout(TICK) {
            Err(RecvTimeoutError::Timeout) if stopwatch.elapsed() < timeout => {}
            received => return received,
        }
    }
}
