//! Who is in the job, and the round that they are in. It makes every decision of the hub, and touches no socket.
//!
//! A process's *slot* is the rank that it was launched as. Its rank is its place among the slots that are in the job.

use std::{collections::BTreeMap, mem, time::Duration};

use crate::{
    network::wire::{Message, Notice, Report, Round},
    shape::Shape,
    spawn::EXIT_STATUS_DELAY,
    transport::{Failure, View},
};

/// How long a rank's report of a broken connection waits for a better explanation, such as a death.
const SUSPICION_DELAY: Duration = Duration::from_secs(1);

pub(super) enum Order {
    Send(Vec<usize>, Notice),
    Disconnect(usize),
}

pub(super) enum Arrival {
    Accepted(View),
    Taken,
    Refused(String),
    Failed(Failure),
}

#[derive(Default)]
struct Member {
    has_connected: bool,
    is_spawned: bool,
    has_left: bool,
    message: Option<Message>,
}

pub(super) struct Roster {
    shape: Shape,
    min_ranks: Option<usize>,
    generation: u64,
    members: BTreeMap<usize, Member>,
    /// The members that are in the present round.
    arrived: usize,
    /// The processes that have come late, and whether each is ready.
    joiners: BTreeMap<usize, bool>,
    admits: bool,
    failure: Option<Failure>,
    /// A member to give up at a certain time, unless something else has happened by then.
    suspect: Option<(Duration, usize, String)>,
    pub(super) orders: Vec<Order>,
}

impl Roster {
    pub(super) fn new(shape: Shape, min_ranks: Option<usize>, failure: Option<Failure>) -> Self {
        Self {
            shape,
            min_ranks,
            generation: 0,
            members: (0..shape.size()).map(|slot| (slot, Member::default())).collect(),
            arrived: 0,
            joiners: BTreeMap::new(),
            admits: min_ranks.is_some(),
            failure,
            suspect: None,
            orders: Vec::new(),
        }
    }

    pub(super) fn is_elastic(&self) -> bool {
        self.min_ranks.is_some()
    }

    pub(super) fn expects_connections(&self) -> bool {
        self.is_elastic() || self.members.values().any(|member| !member.has_connected)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.members[&0].has_left
    }

    /// The joiners that can be admitted. A node's first process prepares its data, so the others wait for that.
    pub(super) fn ready_joiners(&self) -> impl Iterator<Item = usize> {
        let is_ready = |slot| self.members.contains_key(&slot) || self.joiners.get(&slot) == Some(&true);
        let slots = self.joiners.keys().copied();
        slots.filter(move |&slot| is_ready(slot) && is_ready(slot - slot % self.shape.per_node))
    }

    pub(super) fn arrive(&mut self, slot: usize, asked: (Shape, Option<usize>), is_spawned: bool) -> Arrival {
        if let Some(failure) = &self.failure {
            return Arrival::Failed(failure.clone());
        }
        if asked != (self.shape, self.min_ranks) {
            let describe = |(shape, min_ranks): (Shape, Option<usize>)| {
                min_ranks.map_or(shape.to_string(), |least| format!("{shape} with min_ranks = {least}"))
            };
            let (theirs, own) = (describe(asked), describe((self.shape, self.min_ranks)));
            let difference = format!("rank {slot} asks for {theirs}, but rank 0 for {own}");
            self.fail_if_awaited(slot, &difference);
            return Arrival::Refused(difference);
        }
        match self.members.get_mut(&slot) {
            Some(member) if member.has_connected => return Arrival::Taken,
            Some(member) => (member.has_connected, member.is_spawned) = (true, is_spawned),
            None if self.joiners.contains_key(&slot) => return Arrival::Taken,
            None if self.admits => _ = self.joiners.insert(slot, false),
            None => return Arrival::Refused(TOO_LATE.to_owned()),
        }
        Arrival::Accepted(self.view(Vec::new()))
    }

    /// A stray process must not fail the job in the name of a rank that is in it.
    pub(super) fn fail_early(&mut self, node: usize, local_rank: usize, cause: &str) -> Option<Failure> {
        self.fail_if_awaited(node.saturating_mul(self.shape.per_node).saturating_add(local_rank), cause)
    }

    /// Returns the job's failure if the slot was awaited.
    fn fail_if_awaited(&mut self, slot: usize, cause: &str) -> Option<Failure> {
        self.members.get(&slot).filter(|member| !member.has_connected)?;
        self.fail(Failure::new(slot, cause));
        self.failure.clone()
    }

    pub(super) fn hear(&mut self, slot: usize, report: Report, now: Duration) {
        if !self.members.contains_key(&slot) {
            if let (Some(is_ready), Report::Ready) = (self.joiners.get_mut(&slot), report) {
                *is_ready = true;
            }
            return;
        }
        match report {
            Report::Round { generation, message, admits } if generation == self.generation => {
                self.enter_round(slot, message, admits);
            }
            Report::Overdue { generation } if generation == self.generation => self.time_out(slot),
            Report::Suspect { generation, slot: peer, blamed, cause } if generation == self.generation => {
                let (suspect, other) = if peer == 0 || blamed == slot { (slot, peer) } else { (peer, slot) };
                // One that blames itself knows best.
                self.suspect.take_if(|_| blamed == slot);
                let cause = format!("its connection with rank {other} failed: {cause}");
                self.suspect.get_or_insert((now + SUSPICION_DELAY, suspect, cause));
            }
            Report::Ended { slot, is_success, cause } => match self.members.get(&slot) {
                Some(member) if !member.has_connected => {
                    self.fail(Failure::new(slot, &format!("{cause} before joining the job")));
                }
                Some(_) if !is_success && !self.is_elastic() => self.fail(Failure::new(slot, &cause)),
                _ => {}
            },
            Report::Failed(failure) => self.fail(failure),
            Report::AdmitNoMore => self.turn_away_joiners(),
            Report::Leave => self.leave(slot),
            _ => {}
        }
    }

    /// Its connection has closed, or has been silent for too long.
    pub(super) fn miss(&mut self, slot: usize, cause: &str, now: Duration) {
        self.joiners.remove(&slot);
        match self.members.get(&slot) {
            None | Some(Member { has_left: true, .. }) => {}
            Some(Member { is_spawned: true, .. }) if !self.is_elastic() => {
                self.suspect = Some((now + EXIT_STATUS_DELAY, slot, cause.to_owned()));
            }
            Some(_) => self.give_up(&[slot], cause),
        }
    }

    pub(super) fn tick(&mut self, now: Duration) {
        if let Some((_, slot, cause)) = self.suspect.take_if(|(due, ..)| *due <= now) {
            self.give_up(&[slot], &cause);
        }
    }

    fn enter_round(&mut self, slot: usize, message: Message, admits: bool) {
        let member = self.members.get_mut(&slot).expect("only members are heard");
        self.arrived += usize::from(member.message.replace(message).is_none());
        if self.arrived < self.members.len() || self.failure.is_some() {
            return;
        }
        let mut messages = self.end_round();
        if messages.iter().any(|message| !message.to_each.is_empty()) {
            for (rank, &slot) in self.members.keys().enumerate() {
                let own = messages.iter_mut().map(|message| message.take_for(rank)).collect();
                self.orders.push(Order::Send(vec![slot], Notice::Round(Round::pack(own))));
            }
            return;
        }
        if !admits || messages.iter().any(|message| message.header != messages[0].header) {
            return self.tell_all(Notice::Round(Round::pack(messages)));
        }
        for slot in Vec::from_iter(self.ready_joiners()) {
            self.joiners.remove(&slot);
            self.members.insert(slot, Member { has_connected: true, ..Member::default() });
        }
        self.regroup(Vec::new());
    }

    fn end_round(&mut self) -> Vec<Message> {
        self.arrived = 0;
        self.members.values_mut().filter_map(|member| member.message.take()).collect()
    }

    fn time_out(&mut self, waiter: usize) {
        // Otherwise the round has ended meanwhile.
        if self.members[&waiter].message.is_none() {
            return;
        }
        let absent = self.members.iter().filter(|(_, member)| member.message.is_none());
        let missing = Vec::from_iter(absent.map(|(&slot, _)| slot));
        match missing.first() {
            Some(1..) if self.is_elastic() => {
                self.give_up(&missing, "it kept the others waiting past the timeout")
            }
            Some(_) => self.orders.push(Order::Send(vec![waiter], Notice::Missing(missing))),
            None => {}
        }
    }

    fn give_up(&mut self, slots: &[usize], cause: &str) {
        let left = self.members.len() - slots.len();
        match self.min_ranks {
            _ if self.failure.is_some() || !slots.iter().all(|slot| self.members.contains_key(slot)) => {}
            Some(least) if slots[0] > 0 && left >= least => {
                for &slot in slots {
                    let verdict =
                        format!("{cause}, so the job has gone on without it; start it again to rejoin");
                    self.orders.push(Order::Send(vec![slot], Notice::Failed(Failure::new(slot, &verdict))));
                    self.orders.push(Order::Disconnect(slot));
                    self.members.remove(&slot);
                }
                self.end_round();
                self.regroup(slots.iter().map(|&slot| Failure::new(slot, cause)).collect());
            }
            Some(least) if slots[0] > 0 => {
                let cause = format!("{cause}, which leaves {left} rank(s), fewer than min_ranks = {least}");
                self.fail(Failure::new(slots[0], &cause));
            }
            _ => self.fail(Failure::new(slots[0], cause)),
        }
    }

    fn regroup(&mut self, lost: Vec<Failure>) {
        (self.generation, self.suspect) = (self.generation + 1, None);
        self.tell_all(Notice::View(self.view(lost)));
    }

    fn leave(&mut self, slot: usize) {
        // The first to leave ends every round but a parked one, and only rank 0 ends that.
        let is_news = slot == 0 || self.members.values().all(|member| !member.has_left);
        self.members.entry(slot).or_default().has_left = true;
        self.turn_away_joiners();
        if is_news {
            self.tell_all(Notice::Left(slot));
        }
    }

    fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            let all = self.members.keys().chain(self.joiners.keys()).copied().collect();
            self.orders.push(Order::Send(all, Notice::Failed(failure.clone())));
            self.failure = Some(failure);
        }
    }

    fn turn_away_joiners(&mut self) {
        self.admits = false;
        for slot in mem::take(&mut self.joiners).into_keys() {
            self.orders.push(Order::Send(vec![slot], Notice::Failed(Failure::new(slot, TOO_LATE))));
            self.orders.push(Order::Disconnect(slot));
        }
    }

    fn view(&self, lost: Vec<Failure>) -> View {
        View { generation: self.generation, slots: self.members.keys().copied().collect(), lost }
    }

    fn tell_all(&mut self, notice: Notice) {
        self.orders.push(Order::Send(self.members.keys().copied().collect(), notice));
    }
}

const TOO_LATE: &str = "it has come too late to join: the job's first run has ended";
