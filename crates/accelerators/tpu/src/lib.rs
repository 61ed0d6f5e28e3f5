//! Fulmen's accelerator for Google's TPUs: XLA, with libtpu as its plugin. It has not run on a TPU yet.
//!
//! The `fulmen-tpu-check` program tells whether a step compiles for a TPU, on a machine that has none.
//!
//! The crate is empty without its `backend` feature. The `tpu` feature of `fulmen` turns that on.
#![cfg(feature = "backend")]

mod accelerator;
mod hardware;
mod strategy;

pub use accelerator::Tpu;
#[doc(hidden)]
pub use accelerator::libtpu;
pub use strategy::PerCore;
