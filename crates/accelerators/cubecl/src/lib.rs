//! The fused operations of Fulmen's `cuda` and `wgpu` accelerators, as CubeCL kernels.
//!
//! They compute in f32 whatever the tensors' type, add in a fixed order, and need no tuning. Matrix products stay
//! burn's. The kernels have run on Mesa's software Vulkan driver, and not on a GPU.
//!
//! The crate serves Fulmen's own crates, and is empty without its `backend` feature.
#![cfg(feature = "backend")]
#![doc(hidden)]

mod activation;
mod attention;
mod batch_norm;
mod columns;
mod cross_entropy;
mod dispatch;
mod dropout;
mod flat;
mod launch;
mod norm;
mod profile;
mod rotary;
mod sums;
mod update;

pub use dispatch::register;
pub use profile::Profile;
