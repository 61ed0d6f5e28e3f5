//! The strategy for Graphcore's IPUs, and `ipu-sim`, which simulates their arithmetic and their memory limit
//! on the CPU. Nothing here drives a real IPU.
//!
//! The crate is empty without its `backend` feature. The `ipu` feature of `fulmen` turns that on.
#![cfg(feature = "backend")]

mod accelerator;
mod config;
mod memory;
mod rounding;
mod simulator;
mod strategy;

pub use accelerator::IpuSim;
pub use config::{IpuConfig, Overflow};
pub use strategy::IpuStrategy;
