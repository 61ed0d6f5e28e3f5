//! Copies from one GPU to another through the driver. burn's own copies go through the host.
#![allow(unsafe_code)]

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use burn::tensor::{Device, Tensor};
use cudarc::driver::sys::cuMemcpyPeerAsync;
use cudarc::driver::{CudaContext, CudaStream};
use fulmen_autodiff::internal::{raise, reshape};

use crate::buffer::Buffer;

/// A stream for each open GPU. cudarc and burn both use a GPU's primary context, so an address of one is valid for
/// the other.
static STREAMS: Mutex<BTreeMap<usize, Arc<CudaStream>>> = Mutex::new(BTreeMap::new());

pub(crate) fn open(index: usize) -> Result<()> {
    let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Entry::Vacant(place) = streams.entry(index) {
        place.insert(CudaContext::new(index)?.new_stream()?);
    }
    Ok(())
}

fn stream_of(device: &Device) -> Option<Arc<CudaStream>> {
    let streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    streams.iter().find(|(index, _)| Device::cuda(**index) == *device).map(|(_, stream)| stream.clone())
}

/// The tensor may have any rank.
pub(crate) fn receive(tensor: Tensor<1>, device: &Device) -> Tensor<1> {
    match stream_of(&tensor.device()).zip(stream_of(device)).filter(|_| tensor.shape().num_elements() > 0) {
        Some((from, to)) => copy(tensor, device, [from, to])
            .context("cannot copy between two GPUs")
            .unwrap_or_else(|error| raise(error)),
        None => tensor.to_device(device),
    }
}

fn copy(tensor: Tensor<1>, device: &Device, [from, to]: [Arc<CudaStream>; 2]) -> Result<Tensor<1>> {
    let (shape, dtype, origin) = (tensor.shape(), tensor.dtype(), tensor.device());
    let copy = Tensor::empty([shape.num_elements()], (device, dtype));
    let (source, destination) = (Buffer::to_read(tensor)?, Buffer::to_write(&copy)?);
    // burn does not expose its streams, so the copy cannot be ordered after them, and the host must wait.
    origin.sync()?;
    device.sync()?;
    to.context().bind_to_thread()?;
    let ([source, destination], bytes) =
        ([&source, &destination].map(|it| it.address as u64), shape.num_elements() * dtype.size());
    // SAFETY: both buffers are leased and have so many bytes, and burn has no work left for them.
    unsafe {
        cuMemcpyPeerAsync(
            destination,
            to.context().cu_ctx(),
            source,
            from.context().cu_ctx(),
            bytes,
            to.cu_stream(),
        )
    }
    .result()?;
    to.synchronize()?;
    Ok(reshape(copy, shape))
}
