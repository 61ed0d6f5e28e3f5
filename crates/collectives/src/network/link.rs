//! A rank's connection to the hub, as its threads share it.

use std::{
    io::{self, Write},
    net::{Shutdown, TcpStream},
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{
    hub::Hub,
    socket::Polled,
    wire::{self, Report},
};
use crate::{
    exit::{await_thread, has_ended_threads},
    stopwatch::Stopwatch,
    transport::{Failure, GRACE},
};

/// A wait outside the link, which must end when the job fails or its ranks change.
pub(super) trait Interrupt: Send + Sync {
    fn interrupt(&self);
    /// A number that identifies the wait in progress, if there is one.
    fn current_wait(&self) -> Option<u64>;
}

pub(super) struct Link {
    pub(super) socket: TcpStream,
    /// Held while a frame is written.
    writing: Mutex<()>,
    /// The connection is over, or this process has left.
    pub(super) is_closed: AtomicBool,
    has_left: AtomicBool,
    pub(super) failure: OnceLock<Failure>,
    /// The generation of the latest view that has arrived. The rank's own thread may not have seen it yet.
    pub(super) generation: AtomicU64,
    /// What carries the tensors, and how long one of its waits may take.
    pub(super) ring: Mutex<Option<(Arc<dyn Interrupt>, Duration)>>,
    /// Set when the job is closed, to how long spawned ranks may run on.
    pub(super) closing: OnceLock<Duration>,
    pub(super) hub: Mutex<Option<Hub>>,
    pub(super) watcher: Mutex<Option<JoinHandle<()>>>,
}

pub(super) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    pub(super) fn new(socket: TcpStream, generation: u64, hub: Option<Hub>) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            writing: Mutex::default(),
            is_closed: AtomicBool::new(false),
            has_left: AtomicBool::new(false),
            failure: OnceLock::new(),
            generation: generation.into(),
            ring: Mutex::default(),
            closing: OnceLock::new(),
            hub: Mutex::new(hub),
            watcher: Mutex::default(),
        })
    }

    /// If the hub takes nothing for `timeout`, the connection is closed. Only reading reports a failure.
    pub(super) fn send(&self, report: &Report, timeout: Duration) {
        self.write(locked(&self.writing), report, timeout);
    }

    /// Any other message that is being written serves as well.
    pub(super) fn send_heartbeat(&self) {
        self.writing.try_lock().into_iter().for_each(|turn| self.write(turn, &Report::Heartbeat, GRACE));
    }

    fn write(&self, _turn: MutexGuard<'_, ()>, report: &Report, timeout: Duration) {
        let (frame, mut sent, mut stopwatch) = (wire::frame(report), 0, Stopwatch::start());
        while sent < frame.len() && !self.is_closed.load(SeqCst) {
            match Polled(&self.socket).write(&frame[sent..]) {
                Ok(len) => sent += len,
                Err(error) if !wire::is_pause(&error) => return,
                Err(_) if stopwatch.elapsed() >= timeout => return self.disconnect(),
                Err(_) => {}
            }
        }
    }

    pub(super) fn interrupt_ring(&self) {
        locked(&self.ring).iter().for_each(|(ring, _)| ring.interrupt());
    }

    pub(super) fn disconnect(&self) {
        self.is_closed.store(true, SeqCst);
        _ = self.socket.shutdown(Shutdown::Both);
    }

    pub(super) fn has_left(&self) -> bool {
        self.has_left.load(SeqCst)
    }

    /// Leaves the job, and waits briefly for the hub to take note. Without `says_so` the rank counts as lost.
    pub(super) fn leave(&self, says_so: bool) {
        if self.has_left.swap(true, SeqCst) {
            return;
        }
        if says_so {
            self.send(&Report::Leave, GRACE);
        }
        _ = self.socket.shutdown(Shutdown::Write);
        let mut stopwatch = Stopwatch::start();
        while !self.is_closed.load(SeqCst) && stopwatch.elapsed() < GRACE / 3 {
            thread::sleep(Duration::from_millis(1));
        }
        self.disconnect();
        locked(&self.hub).take();
    }

    /// Leaves the job, and waits until the spawned ranks have exited or been killed.
    pub(super) fn close(&self, timeout: Duration) {
        if has_ended_threads() {
            return;
        }
        self.closing.get_or_init(|| timeout);
        self.leave(true);
        let watcher = locked(&self.watcher).take();
        watcher.into_iter().for_each(await_thread);
    }
}
