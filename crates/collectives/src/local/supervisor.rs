//! The thread that admits ranks, notices their deaths and ends the children of a failed job, whatever the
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
    board::Board,
    rendezvous::{Door, Link},
    segment::Segment,
    spawn::Children,
};
use crate::{
    Result,
    error::Attempt,
    stopwatch::{self, Stopwatch},
    transport::{Failure, GRACE},
};

/// How long a vague account of a rank's end is held back, so that its parent can give the exit status.
pub(super) const EXIT_STATUS_DELAY: Duration = Duration::from_millis(500);

/// Sockets wake the thread at once. Children and the board are looked at this often.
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
        door: Option<Door>,
        link: Option<Link>,
        children: Children,
    ) -> Result<Self> {
        let (waker, alarm) = UnixStream::pair().attempting("create a socket")?;
        let closing = Closing::default();
        let links = link.into_iter().collect();
        let watch = Watch {
            door,
            links,
            children,
            lost: Vec::new(),
            since_failure: None,
            since_closing: None,
            alarm,
            closing: closing.clone(),
        };
        let thread = thread::Builder::new()
            .name("fulmen-watch".to_owned())
            .spawn(move || watch.run(segment.board()))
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

struct Watch {
    door: Option<Door>,
    links: Vec<Link>,
    children: Children,
    /// Ranks whose link has closed, and when to report them unless more is known by then.
    lost: Vec<(usize, Instant)>,
    since_failure: Option<Stopwatch>,
    since_closing: Option<Stopwatch>,
    alarm: UnixStream,
    closing: Closing,
}

impl Watch {
    fn run(mut self, board: Board<'_>) {
        while self.closing.get().is_none() || self.children.first_rank().is_some() {
            self.await_news();
            if let Some(door) = &mut self.door {
                self.links.extend(door.admit(board));
            }
            self.door.take_if(|door| !door.is_open());
            for (rank, status) in self.children.reap() {
                record_exit(board, rank, status);
            }
            self.check_links(board);
            self.enforce_deadlines(board);
        }
    }

    fn await_news(&self) {
        let is_closing = self.closing.get().is_some();
        let mut sockets: Vec<_> = (self.door.iter().flat_map(Door::sockets))
            .chain(self.links.iter().map(|link| link.socket.as_fd()))
            .chain((!is_closing).then(|| self.alarm.as_fd()))
            .map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN))
            .collect();
        // Whatever ends the wait, everything is looked at.
        _ = poll(&mut sockets, Some(if is_closing { &CLOSING_TICK } else { &TICK }));
    }

    fn check_links(&mut self, board: Board<'_>) {
        let now = Instant::now();
        let is_closed = |link: &mut Link| {
            !matches!(recv(&link.socket, &mut [0; 1], RecvFlags::empty()), Err(Errno::AGAIN | Errno::INTR))
        };
        for link in self.links.extract_if(.., is_closed) {
            self.lost.push((link.rank, if link.spawned { now + EXIT_STATUS_DELAY } else { now }));
        }
        for (rank, _) in self.lost.extract_if(.., |(_, due)| *due <= now) {
            if !board.has_left(rank) {
                board.report(&Failure::new(rank, "its process was killed or crashed"));
            }
        }
    }

    fn enforce_deadlines(&mut self, board: Board<'_>) {
        let Some(rank) = self.children.first_rank() else { return };
        let overdue = if board.has_failed() {
            self.since_failure.get_or_insert_with(Stopwatch::start).elapsed() >= GRACE
        } else if let Some(&timeout) = self.closing.get()
            && self.since_closing.get_or_insert_with(Stopwatch::start).elapsed() >= timeout
        {
            board.report(&Failure::new(rank, &format!("it still ran {timeout:?} after the job was closed")));
            true
        } else {
            false
        };
        if overdue {
            self.children = Children::default();
        }
    }
}

fn record_exit(board: Board<'_>, rank: usize, status: Option<ExitStatus>) {
    let has_joined = board.has_reached(rank, 1);
    if has_joined && status.map_or(board.has_left(rank), |status| status.success()) {
        return board.mark_left(rank);
    }
    let when = if has_joined { "" } else { " before joining the job" };
    let how = match status {
        Some(status) if status.code() == Some(101) => format!(" with {status}, that of a panic"),
        Some(status) => format!(" with {status}"),
        None => String::new(),
    };
    board.report(&Failure::new(rank, &format!("its process ended{when}{how}")));
}
