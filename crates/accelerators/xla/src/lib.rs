//! Runs unchanged burn models through XLA: each step is recorded, lowered to StableHLO, and compiled and run
//! by a PJRT plugin.
//!
//! The crate is empty without its `backend` feature. The `tpu` feature of `fulmen` turns that on.
#![cfg(feature = "backend")]

mod accelerator;
mod check;
mod executor;
mod hlo;
mod lower;
mod modules;
mod nvidia;
mod pjrt;
mod plugins;
mod profile;

pub use accelerator::Xla;
#[doc(hidden)]
pub use pjrt::{Footprint, Plugin, Topology};
#[doc(hidden)]
pub use profile::Profile;

/// The variable that holds the path of the `xla` accelerator's plugin.
const PLUGIN_VARIABLE: &str = "FULMEN_PJRT_PLUGIN";
