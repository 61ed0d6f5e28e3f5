//! Fulmen's accelerator for NVIDIA GPUs, on burn's CUDA backend with fusion and autotuning, and
//! NCCL between GPUs.
//!
//! Its kernels have been compiled for an H100, and it has run against a mock of the driver. It has not trained on a GPU.
//!
//! `Cuda` needs this crate's `backend` feature, which the `cuda` feature of `fulmen` turns on.

#[cfg(feature = "backend")]
mod accelerator;
#[cfg(feature = "backend")]
mod buffer;
#[cfg_attr(not(feature = "backend"), allow(dead_code, reason = "it is tested without the backend too"))]
mod cards;
mod driver;
#[cfg_attr(not(feature = "backend"), allow(dead_code, reason = "it is tested without the backend too"))]
mod nccl;
#[cfg(feature = "backend")]
mod nvml;
#[cfg(feature = "backend")]
mod peer;
#[cfg(feature = "backend")]
mod runtime;
#[cfg_attr(not(feature = "backend"), allow(dead_code, reason = "it is tested without the backend too"))]
mod toolkit;
mod wheels;

#[cfg(feature = "backend")]
pub use accelerator::Cuda;
pub use cards::MemoryProfile;

/// What the `xla` accelerator shares with this one. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::driver::{Driver, Gpu, Version};
    pub use crate::wheels::{load_library, python_paths};
}
