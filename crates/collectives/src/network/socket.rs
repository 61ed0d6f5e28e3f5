//! A socket whose reads and writes give up after a [`TICK`], with `WouldBlock`.
//!
//! It polls, because on Windows a socket's own timeout may lose data.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::stopwatch::TICK;

const TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: TICK.subsec_nanos() as _ };

/// The socket must be non-blocking.
pub(super) struct Polled<'a>(pub(super) &'a TcpStream);

impl Polled<'_> {
    fn when(
        &self,
        ready: PollFlags,
        mut call: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        match call(self.0) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                // The call says what has ended the wait.
                _ = poll(&mut [PollFd::new(self.0, ready)], Some(&TIMEOUT));
                call(self.0)
            }
            outcome => outcome,
        }
    }
}

impl Read for Polled<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.when(PollFlags::IN, |mut socket| socket.read(bytes))
    }
}

impl Write for Polled<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when(PollFlags::OUT, |mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
