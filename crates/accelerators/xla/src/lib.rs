//! Runs unchanged burn models through XLA: each step is recorded, lowered to StableHLO, and compiled and run
//! by a PJRT plugin.
//!
//! The crate is empty without its `backend` feature. The `tpu` feature of `fulmen` turns that on.
#![cfg(feature = "backend")]

mod accelerator;
mod executor;
mod hlo;
mod lower;
mod pjrt;

pub use accelerator::Xla;
#[doc(hidden)]
pub use pjrt::{Footprint, Plugin, Topology};
