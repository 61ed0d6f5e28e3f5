//! Fulmen's strategies: data-parallel, sharded and pipelined.
//!
//! A strategy changes the speed of a run and not its result: the trainer cuts each global batch into
//! weighted micro-batches, and a strategy only decides where they run and how their gradients are
//! summed. With the `fulmen` crate, choose one by name:
//!
//! ```text
//! Trainer::builder().strategy("ddp").devices(4)
//! ```
//!
//! Processes on one machine need nothing installed. Across machines they need the feature `gloo` or `mpi`, unless
//! NCCL carries their tensors.

mod buckets;
mod elastic;
mod fsdp;
mod launch;
mod link;
mod membership;
mod parallel;
mod requeue;

#[doc(hidden)]
pub use launch::{adapt_to_launcher, ranks_with_own_devices, siblings};
pub use parallel::Parallel;
pub use requeue::SlurmRequeue;
