//! The ranks of a job, and the checked round that all their collectives are made of.

mod agreement;
mod bytes;
mod call;
mod cancel;
mod elastic;
mod floats;
mod parts;

use std::{fmt, ops::Range, time::Duration};

use self::call::{Call, Collective};
use crate::{
    Error, Result,
    history::history,
    shape::Shape,
    transport::{Bulk, Failure, GLOO_ADVICE, Outgoing, RankConfig, Route, Stall, Transport, WaitLimit},
};

trait Transfer: FnOnce(&mut dyn Bulk, Duration) -> Result<(), Stall> {}
impl<F: FnOnce(&mut dyn Bulk, Duration) -> Result<(), Stall>> Transfer for F {}

/// This process's handle on all the ranks of a [`Job`](crate::Job).
///
/// Every rank must call the same collectives in the same order.
///
/// # Errors
///
/// Any collective fails with [`Error::RankFailed`] when a rank has aborted, died or left, with
/// [`Error::Timeout`] when one is late, and with [`Error::Mismatch`] when one calls something else. The
/// contents of the caller's buffer are then unspecified, and every later collective fails with the same error.
#[doc(alias("ProcessGroup", "communicator"))]
pub struct Group {
    rank: usize,
    size: usize,
    /// The rank that this process was launched as. Errors name that, since a rank changes when another is lost.
    slot: usize,
    shape: Shape,
    timeout: Duration,
    transport: Box<dyn Transport>,
    broken: Option<Error>,
    /// Like `broken`, but the ranks are still in step, and can [go on](Self::recover).
    cancelled: Option<Error>,
}

impl Group {
    pub(crate) fn new(
        RankConfig { rank, shape, timeout, .. }: RankConfig,
        transport: Box<dyn Transport>,
    ) -> Self {
        let mut group = Self {
            rank,
            size: shape.size(),
            slot: rank,
            shape,
            timeout,
            transport,
            broken: None,
            cancelled: None,
        };
        if let Some(view) = group.transport.elastic().map(|elastic| elastic.view().clone()) {
            group.adopt(&view);
        }
        group
    }

    /// This process's number, below [`world_size`](Self::world_size).
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks on all nodes.
    pub fn world_size(&self) -> usize {
        self.size
    }

    /// This process's number on its node, below [`local_size`](Self::local_size).
    pub fn local_rank(&self) -> usize {
        self.slot % self.shape.per_node
    }

    /// The number of ranks on each node.
    #[doc(alias = "local_world_size")]
    pub fn local_size(&self) -> usize {
        self.shape.per_node
    }

    /// The number of this process's node.
    pub fn node_rank(&self) -> usize {
        self.slot / self.shape.per_node
    }

    /// Sets how long this rank's collectives wait for other ranks. A long transfer that keeps moving is not
    /// cut short.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Waits until every rank has called this.
    pub fn barrier(&mut self) -> Result<()> {
        self.round(Collective::Barrier.call(0), Outgoing::ToAll(&[]))
    }

    /// Fails the job: the current or next collective of every rank gives an error with this rank and `cause`,
    /// of which the first 2000 bytes are kept.
    ///
    /// Never blocks. If the job has already failed, the earlier cause stands.
    pub fn abort(&mut self, cause: &str) {
        if self.broken.is_none() {
            let failure = Failure::new(self.slot, cause);
            self.fail(&failure, failure.clone().into());
        }
    }

    pub(crate) fn close(&mut self) -> Result<()> {
        let closed = self.transport.close(self.timeout);
        self.usable().and(closed)
    }

    fn usable(&self) -> Result<()> {
        self.broken.as_ref().or(self.cancelled.as_ref()).cloned().map_or(Ok(()), Err)
    }

    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.rank).chain(self.rank + 1..self.world_size())
    }

    /// Exchanges one message with every peer, and checks that they are all in the same call.
    fn round(&mut self, call: Call, outgoing: Outgoing<'_>) -> Result<()> {
        self.usable()?;
        let outcome = self.transport.exchange(call.encode(), outgoing, WaitLimit::Within(self.timeout));
        self.check_outcome(call, outcome)
    }

    fn has_tensors_in_rounds(&mut self) -> bool {
        matches!(self.transport.route(), Route::Rounds)
    }

    /// Checks the call in an empty round, and then moves its tensors.
    fn in_bulk(&mut self, call: Call, transfer: impl Transfer) -> Result<()> {
        self.round(call, Outgoing::ToAll(&[]))?;
        self.transfer(call, transfer)
    }

    fn transfer(&mut self, call: Call, transfer: impl Transfer) -> Result<()> {
        let Route::Bulk(bulk) = self.transport.route() else {
            return Err(Error::NoTransport { reason: format!("{call} would cross hosts"), fix: GLOO_ADVICE });
        };
        transfer(bulk, self.timeout).map_err(|stall| self.explain(call, stall))
    }

    fn check_outcome(&mut self, call: Call, outcome: Result<(), Stall>) -> Result<()> {
        outcome.map_err(|stall| self.explain(call, stall))?;
        if (0..self.size).any(|rank| self.call_of(rank, call).collective == Collective::Cancel) {
            return Err(self.learn_cause(None));
        }
        self.require_same_call(call)
    }

    fn explain(&mut self, call: Call, stall: Stall) -> Error {
        let failure = match stall {
            Stall::Regrouped(view) => {
                self.adopt(&view);
                let lost =
                    view.lost.iter().map(|lost| format!("rank {} is lost: {}", lost.rank, lost.cause()));
                return Error::RanksLost(Vec::from_iter(lost).join("; "));
            }
            Stall::Failed(failure) => failure,
            Stall::Left(rank) => Failure::new(rank, &format!("it left the job before {call}")),
            Stall::Missing(missing) => {
                let timeout = self.timeout;
                history().has_missed_rank_0 = missing[0] == 0;
                let failure =
                    Failure::new(missing[0], &format!("it did not reach {call} within {timeout:?}"));
                return self
                    .fail(&failure, Error::Timeout { collective: call.to_string(), missing, timeout });
            }
        };
        self.fail(&failure, failure.clone().into())
    }

    /// Every rank sees every header and compares with rank 0's, so all give the same error.
    fn require_same_call(&mut self, own: Call) -> Result<()> {
        let expected = self.call_of(0, own);
        let Some(rank) = (1..self.world_size()).find(|&rank| !self.call_of(rank, own).matches(expected))
        else {
            return Ok(());
        };
        let called = self.call_of(rank, own).to_string();
        let error = Error::Mismatch { rank, called, expected: expected.to_string() };
        Err(self.fail(&Failure::new(rank, &error.to_string()), error))
    }

    fn call_of(&self, rank: usize, own: Call) -> Call {
        if rank == self.rank { own } else { Call::decode(self.transport.header(rank)) }
    }

    fn fail(&mut self, for_peers: &Failure, error: Error) -> Error {
        self.transport.report(for_peers);
        history().has_failed = true;
        self.broken.insert(error).clone()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank).field("shape", &self.shape).finish_non_exhaustive()
    }
}

/// The part of `whole` that travels in round `index`, when a round carries `capacity`. Empty past the end.
fn chunk(whole: Range<usize>, index: usize, capacity: usize) -> Range<usize> {
    let start = whole.end.min(whole.start + index * capacity);
    start..whole.end.min(start + capacity)
}
