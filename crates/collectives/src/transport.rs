//! The one operation that a transport supplies. Collectives are written once, on top of it, which is why every
//! transport gives the same bits.

use std::time::Duration;

use crate::{Error, Result, shape::Shape};

/// How long the ranks of a failed job get to report the failure and clean up.
pub(crate) const GRACE: Duration = Duration::from_secs(3);

/// The fix that an error gives when the ranks are on several hosts.
pub(crate) const MPI_ADVICE: &str = if cfg!(feature = "mpi") {
    "start the job with `mpirun` or `srun --mpi=pmix`, which the `mpi` feature needs"
} else {
    "turn on the cargo feature `mpi`, and start the job with `mpirun` or `srun --mpi=pmix`"
};

/// What a transport needs in order to connect one rank.
#[derive(Clone, Copy)]
pub(crate) struct RankConfig {
    pub(crate) rank: usize,
    pub(crate) shape: Shape,
    pub(crate) timeout: Duration,
}

/// Says which collective a message belongs to. Transports carry it and do not read it.
pub(crate) type Header = [u64; 2];

/// Moves bytes in rounds. In a round, every rank sends one message to every other rank.
pub(crate) trait Transport: Send {
    /// The most bytes in one message: a multiple of 64, and the same on every rank.
    fn capacity(&self) -> usize;

    /// Sends this rank's messages and waits for everyone else's. After a stall, no round follows.
    fn exchange(&mut self, header: Header, outgoing: Outgoing<'_>, limit: WaitLimit) -> Result<(), Stall>;

    /// The header that `peer` sent in the last round.
    fn header(&self, peer: usize) -> Header;

    /// The bytes that `peer` sent in the last round, aligned for `f32` and padded to the capacity.
    fn payload(&self, peer: usize) -> &[u8];

    /// Tells all ranks that the job has failed, unless an earlier failure is known. Never blocks.
    fn report(&mut self, failure: &Failure);

    /// Leaves the job, and waits up to `timeout` for the processes that this one started.
    fn close(&mut self, timeout: Duration) -> Result<()>;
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
}

/// The root cause of a failed job, as it travels between ranks.
#[derive(Clone, Debug)]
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
