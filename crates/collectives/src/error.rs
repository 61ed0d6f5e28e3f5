//! What can go wrong in starting a job or in a collective.

use std::{io, sync::Arc, time::Duration};

use crate::Launcher;

/// The result of a fallible call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job did not start, or a collective did not complete.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rank aborted, died or left early. It is the first that did, not one that failed in consequence.
    #[error("rank {rank} failed: {cause}")]
    #[non_exhaustive]
    RankFailed {
        /// The rank at fault.
        rank: usize,
        /// What happened to it, as far as that is known.
        cause: String,
    },

    /// The job has `min_ranks`, and goes on without some ranks. The collective has completed on no survivor.
    #[doc(hidden)]
    #[error("{0}")]
    RanksLost(String),

    /// Some ranks did not arrive in time.
    #[error(
        "ranks {missing:?} did not reach {collective} within {timeout:?}; if they are only slow, raise the timeout"
    )]
    #[non_exhaustive]
    Timeout {
        /// The collective that this rank waited in.
        collective: String,
        /// The ranks that it waited for.
        missing: Vec<usize>,
        /// How long it waited.
        timeout: Duration,
    },

    /// Ranks called different collectives, or one collective with different lengths or roots.
    #[error("rank {rank} called {called} while rank 0 called {expected}; all ranks must make the same calls")]
    #[non_exhaustive]
    Mismatch {
        /// The first rank that differs from rank 0.
        rank: usize,
        /// Its call.
        called: String,
        /// Rank 0's call.
        expected: String,
    },

    /// Ranks differ in a value that they must share.
    #[error("ranks disagree on {key}: rank 0 has {expected}, rank {rank} has {found}")]
    #[non_exhaustive]
    Disagreement {
        /// The name of the value.
        key: String,
        /// The first rank that differs from rank 0.
        rank: usize,
        /// Its value.
        found: String,
        /// Rank 0's value.
        expected: String,
    },

    /// An environment variable is malformed, or contradicts the others.
    #[error("{name}={value:?} is not valid: expected {expected}")]
    #[non_exhaustive]
    Variable {
        /// The variable.
        name: &'static str,
        /// Its value.
        value: String,
        /// What would be valid.
        expected: String,
    },

    /// Only some of a launcher's variables are set.
    #[error("{name} is not set, though {because} is; set both or neither")]
    #[non_exhaustive]
    MissingVariable {
        /// The variable that is missing.
        name: &'static str,
        /// The variable by which the launcher was detected.
        because: &'static str,
    },

    /// The launcher started another job than the program asked for.
    #[error(
        "{launcher} started {launched}, but the program asks for {requested}; change the program's options, or {fix}"
    )]
    #[non_exhaustive]
    WorldSize {
        /// The launcher.
        launcher: Launcher,
        /// What it started.
        launched: String,
        /// What the [`JobSpec`](crate::JobSpec) asks for.
        requested: String,
        /// How to make the launcher start that.
        fix: String,
    },

    /// No transport in this build can connect the ranks.
    #[error("{reason}; {fix}")]
    #[non_exhaustive]
    NoTransport {
        /// Why those that it has do not serve.
        reason: String,
        /// What would.
        fix: &'static str,
    },

    /// The ranks could not be started or brought together.
    #[error("cannot start the job: {0}")]
    Start(String),

    /// An argument makes no sense. Nothing was sent to other ranks.
    #[error("{0}")]
    InvalidArgument(String),

    /// The operating system, MPI or an outside program refused.
    #[error("cannot {action}: {error}")]
    #[non_exhaustive]
    System {
        /// What was attempted.
        action: String,
        /// The underlying error.
        error: Arc<io::Error>,
    },
}

/// Turns an operating system error into an [`Error::System`].
pub(crate) trait Attempt<T> {
    fn attempting(self, action: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Attempt<T> for Result<T, E> {
    fn attempting(self, action: &str) -> Result<T> {
        self.map_err(|error| Error::System { action: action.to_owned(), error: Arc::new(error.into()) })
    }
}
