//! Operations on tensors, for models that hold their own parameters.
//!
//! ```
//! use burn::prelude::*;
//! use fulmen_kernels::ops;
//!
//! let device = Device::flex().autodiff();
//! let (x, weight) = (Tensor::<3>::ones([2, 5, 8], &device), Tensor::<2>::ones([8, 3], &device));
//! assert_eq!(ops::gelu(ops::linear(x, weight, None)).dims(), [2, 5, 3]);
//! ```
//!
//! Each has a tuned kernel for f32 and bf16 on the CPU, which computes no gradient for a frozen input. On a GPU or an XLA
//! device that a trainer has opened, most are fused operations in f32, bf16 and f16. Otherwise each is composed of
//! burn's operations. A result has the type of
//! the first argument, and weights are converted to it. With 16 bits, statistics, softmax and losses are in f32.
//!
//! Shapes that do not fit cause a panic that names the operation and the shapes.

mod activation;
mod attention;
mod batch_norm;
mod convolution;
mod cross_entropy;
mod dropout;
mod embedding;
mod jit;
mod linear;
mod norm;
mod rotary;
mod synchronized;
mod weight;

pub use activation::{gelu, gelu_tanh, relu, swiglu};
pub use attention::{Attention, attention};
pub(crate) use batch_norm::{Normalized, normalize};
pub use batch_norm::{Statistics, batch_norm, batch_norm_relu, batch_norm_with};
use burn::tensor::{DType, Tensor};
pub use convolution::conv2d;
pub use cross_entropy::{CrossEntropy, TargetLoss, linear_cross_entropy};
pub use dropout::dropout;
pub use embedding::embedding;
pub use fulmen_autodiff::{Activations, recomputable, recompute};
pub use jit::{JitInput, jit};
pub(crate) use linear::fused_product;
pub use linear::linear;
pub use norm::{layer_norm, rms_norm};
pub use rotary::rotary_embedding;
pub(crate) use weight::Factor;
pub use weight::Weight;

/// The type in which to sum values of `dtype`.
fn accumulator(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// Whether a product of `x` must be widened by hand. On Arm, Flex sums products of f16 in f16.
fn sums_in_f16<const D: usize>(x: &Tensor<D>) -> bool {
    cfg!(target_arch = "aarch64") && x.dtype() == DType::F16 && crate::graph::is_on_flex(x)
}

/// A parameter in the type of the computation. burn's quantizer packs every parameter, and `cast` refuses those.
fn convert<const D: usize>(parameter: Tensor<D>, dtype: DType) -> Tensor<D> {
    parameter.dequantize().cast(dtype)
}

#[track_caller]
fn check_bias(op: &str, bias: Option<&Tensor<1>>, outputs: usize, weight: &[usize]) {
    let shape = bias.map_or([outputs], Tensor::dims);
    assert!(
        shape == [outputs],
        "{op}: a weight of shape {weight:?} needs a bias of shape [{outputs}], not {shape:?}"
    );
}
