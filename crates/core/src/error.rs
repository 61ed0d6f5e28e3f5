//! The trainer's errors, and the guard that turns a panic into one.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

/// Returns an [`Error::Config`](crate::Error::Config) with a formatted message.
#[doc(hidden)]
#[macro_export]
macro_rules! __refuse {
    ($($message:tt)*) => {
        return Err($crate::Error::Config(format!($($message)*)).into())
    };
}
pub(crate) use __refuse as refuse;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run could not start or go on. Each message is complete: it includes its causes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Error {
    /// Options, data and model do not fit together. The message names the value and the fix.
    #[error("{0}")]
    Config(String),
    /// Data could not be prepared or loaded; `at` says which loader or item.
    #[error("{at}: {cause:#}")]
    Data { at: String, cause: anyhow::Error },
    /// One of the task's steps failed or panicked; `at` says which, and on what items.
    #[error("{at}: {cause:#}")]
    #[non_exhaustive]
    Step { at: String, cause: anyhow::Error },
    /// A hook, a logger or one of the task's `configure_*` methods failed or panicked.
    #[error("{hook} failed: {cause:#}")]
    #[non_exhaustive]
    Hook { hook: String, cause: anyhow::Error },
    /// A value is not finite: `detect_anomaly` found it, or a run that had to be
    /// [uninterrupted](crate::Fitted::uninterrupted) diverged. Steps count from 1.
    #[error("{what} is not finite at step {step}")]
    #[non_exhaustive]
    Anomaly { step: u64, what: String },
    /// A checkpoint or a weights file was refused.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Checkpoint { path: PathBuf, reason: String },
    /// A file could not be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: std::io::Error },
    /// A device could not be opened or failed.
    #[error("{0:#}")]
    Device(anyhow::Error),
    /// A device ran out of memory in a `fit`; `advice` names options that need less.
    #[error("the device ran out of memory; {advice}: {cause}")]
    #[non_exhaustive]
    OutOfMemory { advice: String, cause: Box<Error> },
    /// A signal stopped a `fit` that had to be [uninterrupted](crate::Fitted::uninterrupted).
    #[error("received signal {0}")]
    Signal(i32),
    /// The ranks could not meet, or another rank failed.
    #[error("{0:#}")]
    Distributed(anyhow::Error),
    /// The trainer's own part of a step failed, usually by a panic inside a tensor operation.
    #[error("{0:#}")]
    Internal(anyhow::Error),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    pub(crate) fn checkpoint(path: &Path, reason: impl ToString) -> Self {
        Self::Checkpoint { path: path.to_owned(), reason: reason.to_string() }
    }

    /// Wraps a user's error, unless it is one of ours that they merely passed on with `?`.
    pub(crate) fn unwrap_or(cause: anyhow::Error, wrap: impl FnOnce(anyhow::Error) -> Self) -> Self {
        let passed_on = cause.chain().next().is_some_and(|outermost| outermost.is::<Self>());
        if passed_on { cause.downcast().unwrap_or_else(wrap) } else { wrap(cause) }
    }
}

/// Runs code that may panic. burn reports shape mismatches that way, and the other ranks, the
/// exception hooks and the run folder must all be told.
pub fn guard<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let was_guarded = IS_GUARDED.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    IS_GUARDED.set(was_guarded);
    outcome.unwrap_or_else(|payload| {
        let payload = payload.downcast().map_or_else(Ok, |raised: Box<anyhow::Error>| Err(*raised))?;
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(anyhow::anyhow!("panicked: {text}"))
    })
}

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Fails where a signature allows no error. A [`guard`] gets the error whole, and without one it is a panic.
pub(crate) fn raise(error: Error) -> ! {
    assert!(IS_GUARDED.get(), "{error}");
    fulmen_autodiff::internal::raise(error.into())
}

/// [`guard`] for the trainer's own code.
pub(crate) fn guard_own<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    guard(|| Ok(work())).map_err(|cause| Error::unwrap_or(cause, Error::Internal))?
}

/// [`guard`] for a user's hook, named only if it fails.
pub(crate) fn guard_hook<T>(
    hook: impl FnOnce() -> String,
    work: impl FnOnce() -> anyhow::Result<T>,
) -> Result<T> {
    guard(work).map_err(|cause| Error::unwrap_or(cause, |cause| Error::Hook { hook: hook(), cause }))
}

/// A type's name without its module path or parameters.
pub(crate) fn short_type_name<T: ?Sized>() -> &'static str {
    let name = std::any::type_name::<T>();
    let name = name.split('<').next().unwrap_or(name);
    name.rsplit("::").next().unwrap_or(name)
}
