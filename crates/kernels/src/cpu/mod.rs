//! The kernels for f32 and bf16 on Flex, with their backward passes.
//!
//! Each takes shapes that its caller has checked, and returns `None` for tensors that [`Input`](crate::graph::Input)
//! does not take.

mod activation;
mod attention;
mod batch_norm;
mod channels;
mod convolution;
mod cross_entropy;
mod dropout;
mod elementwise;
mod embedding;
mod linear;
mod norm;
mod pooling;
mod rotary;
mod windows;

pub(crate) use activation::{gelu, gelu_tanh, relu, swiglu};
pub(crate) use attention::attention;
pub(crate) use batch_norm::{Epilogue, batch_norm};
pub(crate) use convolution::conv2d;
pub(crate) use cross_entropy::linear_cross_entropy;
pub(crate) use dropout::{DropoutMask, dropout};
pub(crate) use embedding::embedding;
pub(crate) use linear::linear;
pub(crate) use norm::{Norm, norm};
pub(crate) use pooling::max_pool2d;
pub(crate) use rotary::rotary_embedding;
pub(crate) use windows::axes;
