//! Fails the work that the ranks are doing, and keeps the job for their next.
//!
//! The failing rank takes part in the others' next round, whatever collective that belongs to, with a header that
//! says so. All ranks then leave that same round, so they stay in step.

use std::time::Duration;

use super::{Collective, Group};
use crate::{
    Error, Result,
    history::history,
    transport::{Failure, Outgoing, WaitLimit},
};

impl Group {
    /// Like [`abort`](Self::abort), but waits up to `patience` for the others to reach a collective. If they do,
    /// the job can [`recover`](Self::recover). It is no part of the API.
    #[doc(hidden)]
    pub fn cancel(&mut self, cause: &str, patience: Duration) {
        if self.usable().is_err() {
            return;
        }
        let header = Collective::Cancel.call(0).encode();
        match self.transport.exchange(header, Outgoing::ToAll(&[]), WaitLimit::Within(patience)) {
            Ok(()) => _ = self.learn_cause(Some(cause)),
            Err(_) => self.abort(cause),
        }
    }

    /// Makes collectives work again after a [`cancel`](Self::cancel), once all ranks have called this. It fails the
    /// job if that takes longer than `patience`. It is no part of the API.
    #[doc(hidden)]
    pub fn recover(&mut self, patience: Duration) -> Result<()> {
        let Some(cause) = self.cancelled.take().filter(|_| self.broken.is_none()) else {
            return self.usable();
        };
        let call = Collective::Barrier.call(0);
        let outcome =
            self.transport.exchange(call.encode(), Outgoing::ToAll(&[]), WaitLimit::Within(patience));
        if outcome.is_err() {
            self.abort(&cause.to_string());
        }
        self.usable()
    }

    /// Follows a round in which some ranks have cancelled, each with its `own` cause. The lowest one's stands.
    pub(super) fn learn_cause(&mut self, own: Option<&str>) -> Error {
        // With a first byte, since a cause may be empty.
        let own = own.map(|cause| format!("!{cause}")).unwrap_or_default();
        let causes = match self.all_gather_bytes(own.as_bytes()) {
            Ok(causes) => causes,
            Err(error) => return error,
        };
        let (rank, cause) =
            causes.iter().enumerate().find(|(_, it)| !it.is_empty()).expect("a rank has cancelled");
        history().has_failed = true;
        self.cancelled.insert(Failure::new(rank, &String::from_utf8_lossy(&cause[1..])).into()).clone()
    }
}
