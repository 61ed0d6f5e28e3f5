//! What a transport supplies. Collectives are written once, on top of it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, shape::Shape};

/// How long the ranks of a failed job get to report the failure and clean up.
pub(crate) const GRACE: Duration = Duration::from_secs(3);

/// The fix that an error gives when the ranks are on several hosts.
pub(crate) const GLOO_ADVICE: &str =
    "turn on the cargo feature `gloo`, or else `mpi` for a job that `mpirun` or `srun --mpi=pmix` starts";

/// What a transport needs in order to connect one rank.
#[derive(Clone, Copy)]
pub(crate) struct RankConfig {
    pub(crate) rank: usize,
    pub(crate) shape: Shape,
    pub(crate) timeout: Duration,
    pub(crate) min_ranks: Option<usize>,
}

/// Says which collective a message belongs to. Transports carry it and do not read it.
pub(crate) type Header = [u64; 2];

/// Moves bytes in rounds. In a round, every rank sends one message to every other rank.
pub(crate) trait Transport: Send {
    /// The most bytes in one message: a multiple of 64, and the same on every rank.
    fn capacity(&self) -> usize;

    /// Sends this rank's messages and waits for everyone else's. Only a regrouped job has rounds after a stall.
    fn exchange(&mut self, header: Header, outgoing: Outgoing<'_>, limit: WaitLimit) -> Result<(), Stall>;

    /// The header that `peer` sent in the last round.
    fn header(&self, peer: usize) -> Header;

    /// The bytes that `peer` sent in the last round, perhaps padded. If tensors go in rounds, they are aligned.
    fn payload(&self, peer: usize) -> &[u8];

    fn route(&mut self) -> Route<'_> {
        Route::Rounds
    }

    /// There is none unless the job has `min_ranks`.
    fn elastic(&mut self) -> Option<&mut dyn Elastic> {
        None
    }

    /// Tells all ranks that the job has failed, unless an earlier failure is known. Never blocks.
    fn report(&mut self, failure: &Failure);

    /// Leaves the job, and waits up to `timeout` for the processes that this one started.
    fn close(&mut self, timeout: Duration) -> Result<()>;
}

/// How tensors travel.
pub(crate) enum Route<'a> {
    Rounds,
    #[cfg_attr(not(feature = "gloo"), expect(dead_code))]
    Bulk(&'a mut dyn Bulk),
    /// This build has nothing to carry them.
    #[cfg_attr(feature = "gloo", expect(dead_code))]
    Missing,
}

/// Moves buffers of any size outside the rounds. A round must have shown that all ranks pass the same lengths.
pub(crate) trait Bulk {
    /// Gives each buffer's owner its sum in rank order. With no owner, all ranks get it.
    fn sum(&mut self, buffers: Vec<(Option<usize>, &mut [f32])>, timeout: Duration) -> Result<(), Stall>;

    /// Gives all ranks each buffer as its root has it.
    fn share(&mut self, buffers: Vec<(usize, &mut [u8])>, timeout: Duration) -> Result<(), Stall>;
}

/// A transport whose ranks can change. Each method serves that of [`Group`](crate::Group) with its name, and
/// a successful admission is a [`Stall::Regrouped`] in which nobody is lost.
pub(crate) trait Elastic {
    fn view(&self) -> &View;
    fn has_joiners(&self) -> bool;
    fn admit(&mut self, header: Header, limit: WaitLimit) -> Result<(), Stall>;
    fn enter(&mut self) -> Result<(), Stall>;
    fn admit_no_more(&mut self);
    fn withdraw(&mut self);
}

/// The ranks that are in a job at one time.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct View {
    /// Counts the changes.
    pub(crate) generation: u64,
    /// The rank that each was launched as, in ascending order.
    pub(crate) slots: Vec<usize>,
    /// Since the previous view.
    pub(crate) lost: Vec<Failure>,
}

impl View {
    pub(crate) fn rank_of(&self, slot: usize) -> Option<usize> {
        self.slots.binary_search(&slot).ok()
    }
}

/// A rank's messages for one round.
#[derive(Clone, Copy)]
pub(crate) enum Outgoing<'a> {
    ToAll(&'a [u8]),
    ToEach(&'a dyn Fn(usize) -> &'a [u8]),
}

/// How long a round waits for the other ranks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WaitLimit {
    Within(Duration),
    /// For as long as rank 0 is in the job.
    Parked,
}

impl WaitLimit {
    /// The time left after waiting for `waited`.
    pub(crate) fn remaining(self, waited: Duration) -> Duration {
        match self {
            Self::Within(timeout) => timeout.saturating_sub(waited),
            Self::Parked => Duration::MAX,
        }
    }

    /// Whether the wait ends if `rank` has left. Parked ranks leave after rank 0 does, which is no failure.
    pub(crate) fn depends_on(self, rank: usize) -> bool {
        self != Self::Parked || rank == 0
    }
}

/// Why a round did not complete.
pub(crate) enum Stall {
    Failed(Failure),
    /// This rank closed its job, or exited, before the round.
    Left(usize),
    /// These ranks, at least one, had not arrived by the timeout.
    Missing(Vec<usize>),
    /// The job goes on with other ranks.
    Regrouped(View),
}

/// The root cause of a failed job, as it travels between ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) rank: usize,
    cause: String,
}

impl Failure {
    /// Causes are cut to this many bytes, so that reporting one needs no handshake.
    pub(crate) const MAX_CAUSE: usize = 2000;

    pub(crate) fn new(rank: usize, cause: &str) -> Self {
        Self { rank, cause: cause[..cause.floor_char_boundary(Self::MAX_CAUSE)].to_owned() }
    }

    pub(crate) fn cause(&self) -> &str {
        &self.cause
    }
}

impl From<Failure> for Error {
    fn from(Failure { rank, cause }: Failure) -> Self {
        Self::RankFailed { rank, cause }
    }
}

/// The transport of a job with one rank.
pub(crate) struct SingleRank;

impl Transport for SingleRank {
    fn capacity(&self) -> usize {
        1 << 30
    }

    fn exchange(&mut self, _: Header, _: Outgoing<'_>, _: WaitLimit) -> Result<(), Stall> {
        Ok(())
    }

    fn header(&self, _: usize) -> Header {
        unreachable!("a lone rank has no peer")
    }

    fn payload(&self, _: usize) -> &[u8] {
        unreachable!("a lone rank has no peer")
    }

    fn report(&mut self, _: &Failure) {}

    fn close(&mut self, _: Duration) -> Result<()> {
        Ok(())
    }
}
