//! The thread that accepts ranks, notices their deaths and ends the children of a failed job, whatever the
//! program's own threads are doing.

use std::{
    os::{fd::AsFd, unix::net::UnixStream},
    process::ExitStatus,
    sync::{Arc, OnceLock},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{RecvFlags, recv},
};

use super::{
    rendezvous::{Link, Listener},
    segment::Segment,
    state::SharedState,
};
use crate::{
    Result,
    error::Attempt,
    spawn::{Children, EXIT_STATUS_DELAY, describe_exit},
    stopwatch::{self, Stopwatch},
    transport::{Failure, GRACE},
};

/// Sockets wake the thread at once. Children and the shared state are polled this often.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: stopwatch::TICK.subsec_nanos() as _ };
const CLOSING_TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// Set when the job is closed, to how long children may run on.
type Closing = Arc<OnceLock<Duration>>;

pub(super) struct Supervisor {
    closing: Closing,
    /// The thread, and a socket that wakes it by being dropped.
    running: Option<(JoinHandle<()>, UnixStream)>,
}

impl Supervisor {
    pub(super) fn start(
        segment: Arc<Segment>,
        listener: Option<Listener>,
        link: Option<Link>,
        children: Children,
    ) -> Result<Self> {
        let (waker, wake_signal) = UnixStream::pair().attempting("create a socket")?;
        let closing = Closing::default();
        let links = link.into_iter().collect();
        let monitor = Monitor {
            listener,
            links,
            children,
            lost: Vec::new(),
            since_failure: None,
            since_closing: None,
            wake_signal,
            closing: closing.clone(),
        };
        let thread = thread::Builder::new()
            .name("fulmen-watch".to_owned())
            .spawn(move || monitor.run(segment.state()))
            .attempting("start a thread")?;
        Ok(Self { closing, running: Some((thread, waker)) })
    }

    /// Returns once all children have exited or been killed.
    pub(super) fn finish(&mut self, timeout: Duration) {
        if let Some((thread, waker)) = self.running.take() {
            _ = self.closing.set(timeout);
            drop(waker);
            _ = thread.join();
        }
    }
}

struct Monitor {
    listener: Option<Listener>,
    links: Vec<Link>,
    children: Children,
    /// Ranks whose link has closed, and when to report them unless more is known by then.
    lost: Vec<(usize, Instant)>,
    since_failure: Option<Stopwatch>,
    since_closing: Option<Stopwatch>,
    wake_signal: UnixStream,
    closing: Closing,
}

impl Monitor {
    fn run(mut self, state: SharedState<'_>) {
        while self.closing.get().is_none() || self.children.first_rank().is_some() {
            self.wait_for_events();
            if let Some(listener) = &mut self.listener {
                self.links.extend(listener.accept(state));
            }
            self.listener.take_if(|listener| !listener.is_open());
            for (rank, status) in self.children.reap() {
                record_exit(state, rank, status);
            }
            self.check_links(state);
            self.enforce_deadlines(state);
        }
    }

    fn wait_for_events(&self) {
        let is_closing = self.closing.get().is_some();
        let mut sockets: Vec<_> = (self.listener.iter().flat_map(Listener::sockets))
            .chain(self.links.iter().map(|link| link.socket.as_fd()))
            .chain((!is_closing).then(|| self.wake_signal.as_fd()))
            .map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN))
            .collect();
        // The caller checks everything, whatever ends the wait.
        _ = poll(&mut sockets, Some(if is_closing { &CLOSING_TICK } else { &TICK }));
    }

    fn check_links(&mut self, state: SharedState<'_>) {
        let now = Instant::now();
        let is_closed = |link: &mut Link| {
            !matches!(recv(&link.socket, &mut [0; 1], RecvFlags::empty()), Err(Errno::AGAIN | Errno::INTR))
        };
        for link in self.links.extract_if(.., is_closed) {
            self.lost.push((link.rank, if link.spawned { now + EXIT_STATUS_DELAY } else { now }));
        }
        for (rank, _) in self.lost.extract_if(.., |(_, due)| *due <= now) {
            if !state.has_left(rank) {
                state.report(&Failure::new(rank, "its process was killed or crashed"));
            }
        }
    }

    fn enforce_deadlines(&mut self, state: SharedState<'_>) {
        let Some(rank) = self.children.first_rank() else { return };
        let overdue = if state.has_failed() {
            self.since_failure.get_or_insert_with(Stopwatch::start).elapsed() >= GRACE
        } else if let Some(&timeout) = self.closing.get()
            && self.since_closing.get_or_insert_with(Stopwatch::start).elapsed() >= timeout
        {
            state.report(&Failure::new(rank, &format!("it still ran {timeout:?} after the job was closed")));
            true
        } else {
            false
        };
        if overdue {
            self.children = Children::default();
        }
    }
}

fn record_exit(state: SharedState<'_>, rank: usize, status: Option<ExitStatus>) {
    let has_joined = state.has_reached(rank, 1);
    if has_joined && status.map_or(state.has_left(rank), |status| status.success()) {
        return state.mark_left(rank);
    }
    let when = if has_joined { "" } else { " before joining the job" };
    let how = describe_exit(status);
    state.report(&Failure::new(rank, &format!("its process ended{when}{how}")));
}
