//! Under `min_ranks`, a run that loses and gains ranks ends as the unbroken run of one device does.

mod joining;
mod ledger;
mod losses;
mod soak;
