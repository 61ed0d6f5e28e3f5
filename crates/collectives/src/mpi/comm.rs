//! Nonblocking MPI messages that can be abandoned.
//!
//! The `mpi` crate's safe requests must be waited for, which is just what a timeout cannot do. Here a request
//! owns its buffer, and leaks it if MPI may still touch it.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    io,
    mem::{self, MaybeUninit},
    thread,
    time::Duration,
};

use ::mpi::ffi;

use super::runtime;
use crate::{Error, Result, error::Attempt, stopwatch::Stopwatch};

/// A private copy of `MPI_COMM_WORLD`. It is never freed, since abandoned requests may refer to it.
#[derive(Clone, Copy)]
pub(super) struct Comm(ffi::MPI_Comm);

// SAFETY: a `Comm` exists only under MPI_THREAD_MULTIPLE, which lets any thread use any handle.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    pub(super) fn world(timeout: Duration) -> Result<Self> {
        runtime::initialize(timeout)?;
        // Leaked, because MPI may write the handle after a timeout.
        let comm = Box::into_raw(Box::new(MaybeUninit::<ffi::MPI_Comm>::uninit())).cast::<ffi::MPI_Comm>();
        let (mut copying, mut stopwatch) = (Transfer::new(0), Stopwatch::start());
        // SAFETY: MPI is initialized, and `comm` stays valid for good.
        copying.begin(|_, request| unsafe { ffi::MPI_Comm_idup(ffi::RSMPI_COMM_WORLD, comm, request) });
        while !copying.is_done().attempting("copy MPI_COMM_WORLD")? {
            if stopwatch.elapsed() >= timeout {
                return Err(Error::Start(format!("not all ranks answered over MPI within {timeout:?}")));
            }
            back_off(stopwatch.elapsed());
        }
        // SAFETY: the request has completed, so the handle is written and valid.
        unsafe {
            ffi::MPI_Comm_set_errhandler(*comm, ffi::RSMPI_ERRORS_RETURN);
            Ok(Self(*comm))
        }
    }

    pub(super) fn rank_and_size(self) -> (usize, usize) {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the handle is valid, and both pointers are to live integers.
        unsafe {
            ffi::MPI_Comm_rank(self.0, &mut rank);
            ffi::MPI_Comm_size(self.0, &mut size);
        }
        (rank as usize, size as usize)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Tag {
    Round,
    Notice,
}

/// A reusable buffer, and the request that is using it.
pub(super) struct Transfer {
    /// `u64`, so that the payload is aligned.
    buffer: Vec<u64>,
    state: State,
}

enum State {
    Idle,
    Sending(ffi::MPI_Request),
    Receiving(ffi::MPI_Request),
    Failed(c_int),
}

// SAFETY: requests are made only on a `Comm`, and so under MPI_THREAD_MULTIPLE.
unsafe impl Send for Transfer {}

impl Transfer {
    pub(super) fn new(payload: usize) -> Self {
        Self { buffer: vec![0; 2 + payload.div_ceil(8)], state: State::Idle }
    }

    /// The two words and the padded payload of the message that was received.
    pub(super) fn message(&self) -> ([u64; 2], &[u8]) {
        assert!(matches!(self.state, State::Idle));
        ([self.buffer[0], self.buffer[1]], bytemuck::cast_slice(&self.buffer[2..]))
    }

    pub(super) fn send(&mut self, comm: Comm, peer: usize, tag: Tag, words: [u64; 2], payload: &[u8]) {
        self.begin(|buffer, request| {
            buffer[..2].copy_from_slice(&words);
            bytemuck::cast_slice_mut(&mut buffer[2..])[..payload.len()].copy_from_slice(payload);
            let (data, len) = (buffer.as_ptr().cast(), (size_of_val(&words) + payload.len()) as c_int);
            // SAFETY: the buffer holds `len` bytes, and is neither changed nor freed until the request completes.
            unsafe {
                ffi::MPI_Isend(data, len, ffi::RSMPI_UINT8_T, peer as c_int, tag as c_int, comm.0, request)
            }
        });
    }

    pub(super) fn receive(&mut self, comm: Comm, peer: usize, tag: Tag) {
        self.begin(|buffer, request| {
            let (len, data) = (size_of_val(buffer) as c_int, buffer.as_mut_ptr().cast());
            // SAFETY: the buffer holds `len` bytes, and is neither used nor freed until the request completes.
            unsafe {
                ffi::MPI_Irecv(data, len, ffi::RSMPI_UINT8_T, peer as c_int, tag as c_int, comm.0, request)
            }
        });
        if let State::Sending(request) = self.state {
            self.state = State::Receiving(request);
        }
    }

    /// Lets MPI make progress, and says whether the request has completed.
    pub(super) fn is_done(&mut self) -> io::Result<bool> {
        if let State::Sending(request) | State::Receiving(request) = &mut self.state {
            let mut done = 0;
            // SAFETY: the request is active, and MPI allows the status to be ignored.
            match unsafe { ffi::MPI_Test(request, &mut done, ffi::RSMPI_STATUS_IGNORE) } {
                0 if done == 0 => {}
                0 => self.state = State::Idle,
                code => self.state = State::Failed(code),
            }
        }
        match self.state {
            State::Failed(code) => Err(io::Error::other(format!("MPI error {code}"))),
            ref state => Ok(matches!(state, State::Idle)),
        }
    }

    fn begin(&mut self, post: impl FnOnce(&mut [u64], *mut ffi::MPI_Request) -> c_int) {
        assert!(matches!(self.state, State::Idle));
        // SAFETY: a constant of the MPI library.
        let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
        self.state = match post(&mut self.buffer, &mut request) {
            0 => State::Sending(request),
            code => State::Failed(code),
        };
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let State::Receiving(request) = &mut self.state
            && !::mpi::environment::is_finalized()
        {
            // SAFETY: the request is active. Cancelling does not block.
            unsafe { ffi::MPI_Cancel(request) };
            _ = self.is_done();
        }
        if !matches!(self.state, State::Idle) {
            mem::forget(mem::take(&mut self.buffer));
        }
    }
}

/// The pause between two polls. MPI moves data only while it is polled, so this spins at first, and then sleeps for
/// a small share of the time waited. To yield would give a backward pass on the same core a whole time slice.
pub(super) fn back_off(waited: Duration) {
    if waited < Duration::from_micros(100) {
        std::hint::spin_loop();
    } else {
        thread::sleep(
            (waited / 4).min(Duration::from_micros(400)).max(waited / 32).min(Duration::from_millis(10)),
        );
    }
}
