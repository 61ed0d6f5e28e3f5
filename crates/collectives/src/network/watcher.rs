//! The thread that listens to the hub, sends heartbeats and looks after spawned ranks, whatever the program's own
//! threads are doing.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst, mpsc::Sender},
    thread,
    time::Duration,
};

use super::{
    link::{Link, locked},
    socket::Polled,
    wire::{self, Inbox, Notice, Report},
};
use crate::{
    history::history,
    spawn::{Children, describe_exit},
    stopwatch::{Stopwatch, TICK},
    transport::{Failure, GRACE},
};

pub(super) struct Watcher {
    pub(super) link: Arc<Link>,
    pub(super) inbox: Inbox,
    pub(super) notices: Sender<Notice>,
    pub(super) children: Children,
    pub(super) slot: usize,
    pub(super) is_elastic: bool,
    pub(super) heartbeat_timeout: Duration,
}

/// When things last happened, by a clock that stops while this process is suspended.
#[derive(Default)]
struct Times {
    now: Duration,
    heard: Duration,
    beat: Duration,
    ring_wait: Option<(u64, Duration)>,
    lost: Vec<(usize, Duration)>,
    failed: Option<Duration>,
    closed: Option<Duration>,
}

impl Watcher {
    pub(super) fn run(mut self) {
        let (mut clock, mut times) = (Stopwatch::start(), Times::default());
        let is_running = |it: &Self| !it.link.is_closed.load(SeqCst) || it.children.first_rank().is_some();
        while is_running(&self) {
            if self.link.is_closed.load(SeqCst) {
                thread::sleep(TICK / 10);
            } else {
                self.listen(&mut times);
            }
            times.now = clock.elapsed();
            self.time_ring(&mut times);
            self.watch_children(&mut times);
        }
    }

    fn listen(&mut self, times: &mut Times) {
        match self.inbox.receive(Polled(&self.link.socket), wire::LONGEST_NOTICE) {
            Ok(notice) => {
                times.heard = times.now;
                if let Notice::View(view) = &notice {
                    times.lost.extend(view.lost.iter().map(|lost| (lost.rank, times.now)));
                }
                self.pass_on(notice);
            }
            Err(error) if !wire::is_pause(&error) => self.lose_hub(&super::cause_of_loss(&error)),
            Err(_)
                if self.is_elastic && self.slot > 0 && times.now >= times.heard + self.heartbeat_timeout =>
            {
                self.lose_hub(&super::cause_of_silence(self.heartbeat_timeout));
            }
            Err(_) => {}
        }
        if times.now >= times.beat + super::heartbeat_period(self.heartbeat_timeout) {
            times.beat = times.now;
            self.link.send_heartbeat();
        }
    }

    /// The ring is interrupted first, so that the rank cannot have replaced it by then.
    fn pass_on(&mut self, notice: Notice) {
        match &notice {
            Notice::Heartbeat => return,
            Notice::View(view) => {
                self.link.generation.store(view.generation, SeqCst);
                self.link.interrupt_ring();
            }
            Notice::Failed(failure) => {
                history().has_missed_rank_0 |= self.is_elastic && failure.rank == self.slot;
                self.link.failure.get_or_init(|| failure.clone());
                self.link.interrupt_ring();
            }
            // The hub closes next, which is no failure.
            Notice::Left(0) => self.link.disconnect(),
            Notice::Round(_) | Notice::Missing(_) | Notice::Left(_) => {}
        }
        _ = self.notices.send(notice);
    }

    fn lose_hub(&mut self, cause: &str) {
        // First, or a hub that still hears this rank would be told that rank 0 has failed.
        self.link.disconnect();
        if !self.link.has_left() && self.link.failure.get().is_none() {
            history().has_missed_rank_0 = true;
            self.pass_on(Notice::Failed(Failure::new(0, cause)));
        }
    }

    fn time_ring(&self, times: &mut Times) {
        let Some((ring, timeout)) = &*locked(&self.link.ring) else { return };
        times.ring_wait = ring.current_wait().map(|wait| match times.ring_wait {
            Some((earlier, since)) if earlier == wait => (wait, since),
            _ => (wait, times.now),
        });
        if times.ring_wait.is_some_and(|(_, since)| times.now - since >= *timeout) {
            ring.interrupt();
        }
    }

    fn watch_children(&mut self, times: &mut Times) {
        for (slot, status) in self.children.reap() {
            let is_success = status.is_none_or(|status| status.success());
            let cause = format!("its process ended{}", describe_exit(status));
            let failure = Failure::new(slot, &cause);
            self.link.send(&Report::Ended { slot, is_success, cause }, GRACE);
            // The hub does not hear a rank that has left.
            if !is_success && !self.is_elastic && (self.link.has_left() || self.link.is_closed.load(SeqCst)) {
                self.link.failure.get_or_init(|| failure);
            }
        }
        // One that is frozen would never exit.
        for (slot, _) in times.lost.extract_if(.., |(_, at)| times.now - *at >= GRACE) {
            self.children.kill(slot);
        }
        let Some(slot) = self.children.first_rank() else { return };
        let is_overdue = match (self.link.failure.get(), self.link.closing.get()) {
            (Some(_), _) => times.now - *times.failed.get_or_insert(times.now) >= GRACE,
            (None, Some(&timeout)) if times.now - *times.closed.get_or_insert(times.now) >= timeout => {
                let cause = format!("it still ran {timeout:?} after the job was closed");
                self.link.failure.set(Failure::new(slot, &cause)).is_ok()
            }
            (None, _) => false,
        };
        if is_overdue {
            self.children = Children::default();
        }
    }
}
