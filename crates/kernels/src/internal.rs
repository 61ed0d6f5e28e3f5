//! What Fulmen's CPU accelerator, its models, tests and benchmarks use. It is no part of the API, and may change
//! in any release.

use burn::backend::TensorMetadata;
use burn::backend::flex::FlexTensor;
use burn::tensor::DType;

pub use crate::floats::{round, widen};
pub use crate::graph::DECLINES_CHECKPOINTED;
pub use crate::layers::batch_norm_layer;
pub use crate::matrix::peak_gflops;
pub use crate::threads::map;
use crate::values::{Order, Values};
pub use crate::vector::{dot, vectorized};

/// Converts between f32 and bf16 on all threads. The tensor must have elements.
pub fn cast(tensor: &FlexTensor, dtype: DType) -> FlexTensor {
    Values::new(tensor, Order::RowMajor).cast(dtype).into_tensor(tensor.shape())
}
