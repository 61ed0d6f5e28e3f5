//! Items that a loader may leave out.

use std::{fmt, io};

/// The name of their counter and their metric. An evaluation puts its stage in front.
pub(crate) const SKIPPED_ITEMS: &str = "skipped_items";
/// How many get a warning of their own, for each loader and process.
const MOST_WARNINGS: u32 = 10;

/// An error that [`Source::skip_corrupt`](super::Source::skip_corrupt) allows.
#[derive(Debug)]
pub(super) struct Corrupt(anyhow::Error);

impl Corrupt {
    pub(super) fn mark(cause: anyhow::Error) -> anyhow::Error {
        if cause.chain().any(|cause| cause.is::<io::Error>()) { cause } else { Self(cause).into() }
    }
}

impl fmt::Display for Corrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for Corrupt {}

#[derive(Default)]
pub(super) struct Warnings(u32);

impl Warnings {
    pub(super) fn warn(&mut self, cause: &anyhow::Error) {
        self.0 = self.0.saturating_add(1);
        match self.0 {
            ..MOST_WARNINGS => tracing::warn!("skipping {cause:#}"),
            MOST_WARNINGS => {
                tracing::warn!("skipping {cause:#}; further ones are only counted, as `{SKIPPED_ITEMS}`")
            }
            _ => {}
        }
    }
}
