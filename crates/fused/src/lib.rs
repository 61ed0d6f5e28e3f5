//! Operations that a device runs as one call: the layers of `fulmen::ops` in both passes, and the steps of an update
//! over all of a model's tensors.
//!
//! An accelerator [registers](register) its [`Kernels`] when it opens a device. The GPUs implement them in CubeCL,
//! and XLA lowers them to StableHLO. No operand of a call has autodiff.
//!
//! The crate serves Fulmen's own crates. It is no part of the API, and may change in any release.
#![doc(hidden)]

mod buckets;
pub mod dropout;
mod flat;
mod kernels;
mod layer;
mod tracer;
mod update;

pub use buckets::buckets;
pub use flat::{ALIGNMENT, as_flat, copy_all_to, copy_to, join, separate, split, starts};
pub use kernels::{KernelTime, Kernels, Operands, Spec, kernels_of, register};
pub use layer::{Activation, Attention, BatchNorm, CrossEntropy, Layer, Norm, rotary_frequencies};
pub use tracer::{BackwardPass, Outline, Trace, Traced, Tracer};
pub use update::{Coefficient, Rule, Update};

/// What a call computes. A `?` marks an operand that may be absent.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// A layer, whose variant lists the operands.
    Forward(Layer),
    /// Takes the gradient of the layer's first output, and then those of its inputs and outputs that it
    /// [keeps](Layer::keeps), each in its place. Gives a gradient for each differentiable input that wants one.
    Backward(Layer),
    /// Converts each input to its output's type.
    Cast,
    /// Takes nothing, and fills each output with zeros.
    Zeros,
    /// Gives one flat tensor, in which each input is at its [start](starts). What lies between them is undefined.
    Join,
    /// Undoes [`Join`](Self::Join).
    Split,
    /// Takes `[sum?, term]` for each output, which is flat and f32. A term has any shape and type.
    Accumulate,
    /// Gives one f32 vector with a sum for each input, or 0 for an absent one. The same inputs give the same bits on
    /// every device of a kind.
    Sums {
        /// Whether the elements are squared first.
        of_squares: bool,
    },
    /// An optimizer's step.
    Update(Update),
}

/// Binds operands by a pattern such as `[Some(x), bias]`. A caller that keeps to the contract always matches it.
#[doc(hidden)]
#[macro_export]
macro_rules! operands {
    ([$($pattern:pat),*] = $operands:expr) => {
        let Ok([$($pattern),*]) = <[_; _]>::try_from($operands) else {
            unreachable!("the operands are not {}", stringify!([$($pattern),*]))
        };
    };
}
