//! The memory of a burn tensor, lent to NCCL or to the driver.

use std::any::Any;
use std::ffi::c_void;

use anyhow::{Result, anyhow, ensure};
use burn::backend::Cuda;
use burn::tensor::Tensor;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;

pub(crate) struct Buffer {
    pub(crate) address: *mut c_void,
    /// Keeps the allocator from freeing or moving the memory.
    _lease: Box<dyn Any>,
}

impl Buffer {
    /// The values of a tensor, or a dense copy of them. The work that writes them is queued, so the device must be
    /// synchronized before they are read.
    pub(crate) fn to_read(tensor: Tensor<1>) -> Result<Self> {
        Self::of(burn_cubecl::kernel::into_contiguous(resolve(tensor)?))
    }

    /// The memory of a new, flat tensor, never a copy.
    pub(crate) fn to_write(tensor: &Tensor<1>) -> Result<Self> {
        Self::of(resolve(tensor.clone())?)
    }

    fn of(tensor: CubeTensor) -> Result<Self> {
        ensure!(tensor.is_contiguous(), "the tensor's values have gaps");
        let lease = tensor.client.get_resource::<<CudaRuntime as Runtime>::Server>(tensor.handle.clone())?;
        Ok(Self { address: lease.resource().ptr as *mut c_void, _lease: Box::new(lease) })
    }
}

/// Launches the operations that fusion has held back, and gives their result.
fn resolve(tensor: Tensor<1>) -> Result<CubeTensor> {
    let fused =
        tensor.try_into_primitive::<Cuda>().map_err(|cause| anyhow!("not a CUDA tensor: {cause:?}"))?;
    Ok(fused.client.clone().resolve_tensor_float::<CubeBackend>(fused))
}
