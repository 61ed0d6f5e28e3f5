//! Data-parallel strategies for Fulmen.
//!
//! A strategy changes the speed of a run and not its result: the trainer cuts each global batch into
//! weighted slices, and a strategy only decides where they run and how their sums meet. With the
//! `fulmen` crate, choose one by name:
//!
//! ```text
//! Trainer::builder().strategy("ddp").devices(4)
//! ```
//!
//! Processes on one machine need nothing installed. Across machines they need the feature `mpi`.

mod buckets;
mod data_parallel;
mod launch;
mod membership;
mod requeue;

pub use data_parallel::DataParallel;
pub use launch::adapt_to_launcher;
pub use requeue::SlurmRequeue;
