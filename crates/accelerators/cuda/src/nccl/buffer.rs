//! The memory of a burn tensor, lent to NCCL.

use std::any::Any;

use anyhow::{Result, anyhow, ensure};
use burn::backend::Cuda;
use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;

use super::api::Address;

pub(super) struct Buffer {
    pub(super) address: Address,
    /// Keeps the allocator from freeing or moving the memory.
    _lease: Box<dyn Any>,
}

impl Buffer {
    /// The values of a flat f32 tensor, or a dense copy of them. The work that writes them is queued, so
    /// the device must be synchronized before they are read.
    pub(super) fn to_read(tensor: Tensor<1>) -> Result<Self> {
        Self::of(burn_cubecl::kernel::into_contiguous(resolve(tensor)?))
    }

    /// The memory of a new, flat f32 tensor, never a copy.
    pub(super) fn to_write(tensor: &Tensor<1>) -> Result<Self> {
        Self::of(resolve(tensor.clone())?)
    }

    fn of(tensor: CubeTensor) -> Result<Self> {
        ensure!(tensor.dtype == DType::F32 && tensor.is_contiguous(), "NCCL needs dense f32 values");
        let lease = tensor.client.get_resource::<<CudaRuntime as Runtime>::Server>(tensor.handle.clone())?;
        Ok(Self { address: lease.resource().ptr as Address, _lease: Box::new(lease) })
    }
}

/// Launches the operations that fusion has held back, and gives their result.
fn resolve(tensor: Tensor<1>) -> Result<CubeTensor> {
    let fused =
        tensor.try_into_primitive::<Cuda>().map_err(|cause| anyhow!("not a CUDA tensor: {cause:?}"))?;
    Ok(fused.client.clone().resolve_tensor_float::<CubeBackend>(fused))
}
