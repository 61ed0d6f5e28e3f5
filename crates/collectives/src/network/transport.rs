//! Rounds through the hub, as one rank sees them.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::Duration,
};

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    link::{Link, locked},
    wire::{self, Message, Notice, Report},
};
use crate::{
    Result,
    history::history,
    spawn::EXIT_STATUS_DELAY,
    stopwatch::{Stopwatch, TICK},
    transport::{Elastic, Failure, GRACE, Header, Outgoing, Route, Stall, Transport, View, WaitLimit},
};

pub(crate) struct Network {
    pub(super) link: Arc<Link>,
    pub(super) notices: Receiver<Notice>,
    pub(super) slot: usize,
    pub(super) is_elastic: bool,
    /// It has come late, and has yet to pass a tensor. A failure until then is its own, and not the job's.
    pub(super) is_newcomer: bool,
    /// The last view that this rank has been told of in a round.
    pub(super) view: View,
    /// The hub's end of this rank's connection.
    #[cfg_attr(not(feature = "gloo"), expect(dead_code))]
    pub(super) hub_address: IpAddr,
    /// The last round's.
    pub(super) messages: Vec<Message>,
    /// Only in a portable job: each of the last round's payloads again, where it can be read as floats.
    pub(super) aligned: Option<Vec<Vec<f32>>>,
    /// The ranks that are known to have left.
    pub(super) left: Vec<usize>,
    #[cfg(feature = "gloo")]
    pub(super) ring: Option<crate::ring::Ring>,
}

impl Network {
    pub(super) fn round(&mut self, message: Message, admits: bool, limit: WaitLimit) -> Result<(), Stall> {
        let generation = self.view.generation;
        self.link
            .send(&Report::Round { generation, message, admits }, limit.remaining(Duration::ZERO).max(GRACE));
        let round = match self.next_round(limit) {
            Err(Stall::Missing(missing)) if missing.is_empty() => {
                self.link.send(&Report::Overdue { generation }, GRACE);
                self.next_round(WaitLimit::Within(GRACE))
            }
            round => round,
        };
        self.messages = round.map_err(|stall| match stall {
            Stall::Missing(missing) if missing.is_empty() => Stall::Missing(vec![0]),
            stall => stall,
        })?;
        Ok(())
    }

    /// After the `limit`, the ranks that are missing are not known.
    pub(super) fn next_round(&mut self, limit: WaitLimit) -> Result<Vec<Message>, Stall> {
        let mut stopwatch = Stopwatch::start();
        loop {
            // A failure that is waiting says more than that a rank has left.
            let gone = self.left.iter().copied().find(|&slot| limit.depends_on(slot));
            let wait = match gone {
                // The rank may be exiting, and its exit status would give a better cause.
                Some(1..) if self.aligned.is_some() => EXIT_STATUS_DELAY,
                Some(_) => Duration::ZERO,
                None => TICK,
            };
            match (self.notices.recv_timeout(wait), gone) {
                (Ok(Notice::Round(round)), _) => {
                    return round
                        .unpack()
                        .map_err(|error| Stall::Failed(Failure::new(0, &error.to_string())));
                }
                (Ok(Notice::View(view)), _) => return Err(self.regroup(view)),
                (Ok(Notice::Missing(missing)), _) => return Err(Stall::Missing(missing)),
                (Ok(Notice::Failed(failure)), _) => return Err(Stall::Failed(failure)),
                (Ok(Notice::Left(slot)), _) => self.left.push(slot),
                (Err(_), Some(slot)) => return Err(Stall::Left(slot)),
                (Err(RecvTimeoutError::Disconnected), None) => return Err(Stall::Missing(vec![0])),
                (Ok(Notice::Heartbeat) | Err(RecvTimeoutError::Timeout), _) => {}
            }
            if limit.remaining(stopwatch.elapsed()).is_zero() {
                return Err(Stall::Missing(Vec::new()));
            }
        }
    }

    fn regroup(&mut self, view: View) -> Stall {
        self.close_ring();
        self.view = view.clone();
        Stall::Regrouped(view)
    }

    pub(super) fn close_ring(&mut self) {
        locked(&self.link.ring).take();
        #[cfg(feature = "gloo")]
        self.ring.take();
    }
}

impl Transport for Network {
    fn capacity(&self) -> usize {
        let ranks = self.view.slots.len();
        if self.aligned.is_some() { wire::capacity_to_each(ranks) } else { wire::capacity(ranks) }
    }

    fn exchange(&mut self, header: Header, outgoing: Outgoing<'_>, limit: WaitLimit) -> Result<(), Stall> {
        let mut message = Message { header, ..Message::default() };
        match outgoing {
            Outgoing::ToAll(bytes) => message.payload = bytes.to_vec().into(),
            Outgoing::ToEach(bytes_for) => {
                let part =
                    |rank| if rank == self.slot { Vec::new() } else { bytes_for(rank).to_vec() }.into();
                message.to_each = (0..self.view.slots.len()).map(part).collect();
            }
        }
        self.round(message, false, limit)?;
        for (floats, Message { payload, .. }) in self.aligned.iter_mut().flatten().zip(&self.messages) {
            floats.resize(payload.len().div_ceil(size_of::<f32>()), 0.0);
            cast_slice_mut(floats)[..payload.len()].copy_from_slice(payload);
        }
        Ok(())
    }

    fn header(&self, peer: usize) -> Header {
        self.messages[peer].header
    }

    fn payload(&self, peer: usize) -> &[u8] {
        self.aligned.as_ref().map_or(&self.messages[peer].payload, |aligned| cast_slice(&aligned[peer]))
    }

    fn route(&mut self) -> Route<'_> {
        if self.aligned.is_some() {
            return Route::Rounds;
        }
        cfg_select! {
            feature = "gloo" => { Route::Bulk(self) }
            _ => { Route::Missing }
        }
    }

    fn elastic(&mut self) -> Option<&mut dyn Elastic> {
        self.is_elastic.then_some(self)
    }

    fn report(&mut self, failure: &Failure) {
        self.link.failure.get_or_init(|| failure.clone());
        if self.is_newcomer {
            self.withdraw()
        } else {
            self.link.send(&Report::Failed(failure.clone()), TICK)
        }
    }

    fn close(&mut self, timeout: Duration) -> Result<()> {
        self.link.close(timeout);
        self.close_ring();
        self.link.failure.get().map_or(Ok(()), |failure| Err(failure.clone().into()))
    }
}

impl Elastic for Network {
    fn view(&self) -> &View {
        &self.view
    }

    fn has_joiners(&self) -> bool {
        locked(&self.link.hub).as_ref().is_some_and(|hub| hub.has_joiners())
    }

    fn admit(&mut self, header: Header, limit: WaitLimit) -> Result<(), Stall> {
        self.round(Message { header, ..Message::default() }, true, limit)
    }

    fn enter(&mut self) -> Result<(), Stall> {
        self.link.send(&Report::Ready, GRACE);
        self.next_round(WaitLimit::Parked).map(drop)
    }

    fn admit_no_more(&mut self) {
        self.link.send(&Report::AdmitNoMore, GRACE);
    }

    fn withdraw(&mut self) {
        // With a failure on record, the ranks that this one spawned are ended too.
        self.link.failure.get_or_init(|| Failure::new(self.slot, "it has withdrawn"));
        history().has_missed_rank_0 = true;
        self.link.leave(false);
    }
}
