//! Fulmen's accelerator for NVIDIA GPUs, on burn's CUDA backend with fusion and autotuning, and
//! NCCL between GPUs.
//!
//! It has been compiled, and run on a machine with no GPU. It has not trained on one.
//!
//! `Cuda` needs this crate's `backend` feature, which the `cuda` feature of `fulmen` turns on.

#[cfg(feature = "backend")]
mod accelerator;
#[cfg_attr(not(feature = "backend"), allow(dead_code, reason = "it is tested without the backend too"))]
mod cards;
#[cfg(feature = "backend")]
mod driver;
#[cfg_attr(not(feature = "backend"), allow(dead_code, reason = "it is tested without the backend too"))]
mod nccl;
#[cfg(feature = "backend")]
mod runtime;

#[cfg(feature = "backend")]
pub use accelerator::Cuda;
pub use cards::MemoryProfile;
