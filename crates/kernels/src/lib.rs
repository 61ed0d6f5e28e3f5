//! Tuned CPU kernels for burn's tensors and layers, with their backward passes.
//!
//! A model calls the functions in [`ops`], or keeps burn's own layers and calls [`Tuned::tuned`] in place of `forward`:
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::prelude::*;
//! use fulmen_kernels::Tuned;
//!
//! let device = Device::flex().autodiff();
//! let (layer, x) = (LinearConfig::new(64, 8).init(&device), Tensor::<2>::ones([4, 64], &device));
//! assert!(layer.tuned(x.clone()).all_close(layer.forward(x), Some(1e-4), Some(1e-5)));
//! ```
//!
//! The kernels take f32 and bf16 on Flex, use the widest vector instructions that the processor has, and share the
//! work among the threads of the current rayon pool. The number of threads never changes a bit of a result.
//! A GPU or an XLA device that a trainer has opened has fused operations of its own. Everything else runs on burn's
//! operations: other devices and types, and the settings that an implementation of [`Tuned`] names.

#[cfg(feature = "allocator")]
mod allocator;
mod cpu;
mod floats;
mod fused;
mod graph;
#[doc(hidden)]
pub mod internal;
mod layers;
mod matrix;
pub mod ops;
mod output;
mod scratch;
mod threads;
mod values;
mod vector;

#[cfg(feature = "allocator")]
pub use allocator::ReusingAllocator;
pub use layers::{Sequences, linear_cross_entropy};

/// A layer of burn's that has a faster forward and backward pass on the CPU.
pub trait Tuned<Input> {
    /// What the layer gives.
    type Output;

    /// What `forward` computes, up to float rounding.
    fn tuned(&self, input: Input) -> Self::Output;
}
