//! NCCL as the trainer's interconnect.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, PoisonError};
use std::{env, slice};

use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device, Tensor};
use cudarc::driver::sys::{CUresult, cuStreamQuery};
use cudarc::driver::{CudaContext, CudaStream};
use fulmen_core::{Interconnect, Peers};
use fulmen_fused::{ALIGNMENT, buckets};

use super::api::{Api, Handle};
use super::communicators::{Collective, Communicators, GpuStream};
use super::preflight;
use super::watchdog::Watchdog;
use crate::buffer::Buffer;
use crate::driver::Driver;
use crate::wheels::{load_library, python_paths};

const LIBRARY: &str = "libnccl.so.2";
const VARIABLE: &str = "FULMEN_NCCL";

/// 64 MiB of f32. Beside its tensors, a collective needs two flat copies of one bucket.
const BUCKET_ELEMENTS: usize = 1 << 24;

/// Joins the job's GPUs. If any rank cannot use NCCL, none does, and rank 0 says why.
pub(crate) fn connect(peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
    let library = env::var_os(VARIABLE).filter(|name| !name.is_empty()).unwrap_or_else(|| {
        // If there is none, `Api::load` says so.
        drop(load_library(LIBRARY, python_paths()));
        LIBRARY.into()
    });
    let is_off = library == "off";
    let api = if is_off {
        Err(format!("{VARIABLE} is `off`"))
    } else {
        let fix = format!("install NCCL, or set {VARIABLE} to its library's path or to `off`");
        Api::load(&library).map_err(|cause| format!("{cause:#}; {fix}"))
    };
    let (rank, processes, timeout) = (peers.place.rank, peers.world_size, peers.timeout);
    let indices: Vec<_> = peers.seats.iter().map(|seat| seat.index).collect();
    // NCCL takes the MIG slices of one card for one GPU.
    let driver = Driver::here().map_err(anyhow::Error::msg)?;
    let gpus = indices.iter().map(|&index| Ok(driver.gpu(index)?.card.as_str())).collect::<Result<_>>()?;
    let watchdog = Watchdog { gather: Box::new(move |bytes| peers.all_gather(bytes)), timeout };
    if let Some(obstacle) = preflight::obstacle(&watchdog.gather, api.clone().map(|_| gpus))? {
        if rank == 0 && !is_off {
            tracing::warn!("the GPUs sum through the host, which is slower than NCCL: {obstacle}");
        }
        return Ok(None);
    }
    let streams =
        indices.iter().map(|&index| Ok(CudaContext::new(index)?.new_stream()?)).collect::<Result<_>>()?;
    let communicators =
        Communicators::join(api.map_err(anyhow::Error::msg)?, watchdog, streams, rank, processes)?;
    let devices = indices.into_iter().map(Device::cuda).collect();
    Ok(Some(Box::new(Nccl { communicators: Mutex::new(communicators), devices, rank, processes })))
}

/// cudarc and burn both use a GPU's primary context, so an address of one is valid for the other.
impl GpuStream for Arc<CudaStream> {
    fn make_current(&self) -> Result<()> {
        Ok(self.context().bind_to_thread()?)
    }

    fn stream(&self) -> Handle {
        self.cu_stream().cast()
    }

    fn is_idle(&self) -> Result<bool> {
        self.make_current()?;
        // SAFETY: the stream lives as long as `self`.
        match unsafe { cuStreamQuery(self.cu_stream()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.result().map(|()| true).context("the CUDA device failed during a collective"),
        }
    }
}

struct Nccl {
    communicators: Mutex<Communicators<Arc<CudaStream>>>,
    devices: Vec<Device>,
    rank: usize,
    processes: usize,
}

fn outline(list: &[Tensor<1>]) -> Vec<(usize, DType)> {
    list.iter().map(|one| (one.dims()[0], one.dtype())).collect()
}

impl Nccl {
    fn run(&self, collective: Collective, lists: &mut [Vec<Tensor<1>>]) -> Result<()> {
        let (given, wanted) = (lists.len(), self.devices.len());
        ensure!(given == wanted, "{given} lists were given for this process's {wanted} GPUs; give one each");
        let parts = outline(&lists[0]);
        for (list, device) in lists.iter().zip(&self.devices) {
            ensure!(outline(list) == parts, "the GPUs' tensors differ in length or type; make them alike");
            let is_there = |tensor: &Tensor<1>| tensor.clone().without_autodiff().device() == *device;
            ensure!(list.iter().all(is_there), "a tensor for {device:?} is on another device; move it there");
        }
        let mut waiting: Vec<_> = lists.iter_mut().map(|list| std::mem::take(list).into_iter()).collect();
        for tensors in
            buckets(parts.iter().map(|(length, _)| length.next_multiple_of(ALIGNMENT)), BUCKET_ELEMENTS)
        {
            let mut bucket: Vec<_> =
                waiting.iter_mut().map(|rest| rest.take(tensors.len()).collect()).collect();
            self.run_bucket(collective, &mut bucket)?;
            lists.iter_mut().zip(bucket).for_each(|(list, done)| list.extend(done));
        }
        Ok(())
    }

    /// Each list travels as one flat f32 buffer, since a collective costs much more to start than a copy.
    fn run_bucket(&self, collective: Collective, lists: &mut [Vec<Tensor<1>>]) -> Result<()> {
        let parts = outline(&lists[0]);
        if parts.iter().all(|&(length, _)| length == 0) {
            return Ok(());
        }
        let flatten = |list: &mut Vec<Tensor<1>>| {
            let tensors = list.drain(..).filter(|one| one.dims() != [0]);
            fulmen_fused::join(tensors.map(|one| one.without_autodiff().cast(DType::F32)).collect())
        };
        let (flats, specs): (Vec<_>, Vec<_>) = lists.iter_mut().map(flatten).unzip();
        let [count] = flats[0].dims();
        let results: Vec<_> =
            self.devices.iter().map(|device| Tensor::empty([count], (device, DType::F32))).collect();
        let lend = |(flat, result)| Ok([Buffer::to_read(flat)?, Buffer::to_write(result)?]);
        let buffers = flats.into_iter().zip(&results).map(lend).collect::<Result<Vec<_>>>()?;
        // burn does not expose its streams, so NCCL's stream cannot be ordered after them, and the host must wait.
        self.devices.iter().try_for_each(Device::sync).context("the CUDA device failed")?;
        let addresses: Vec<_> = buffers.iter().map(|[from, to]| [from.address, to.address]).collect();
        let mut communicators = self.communicators.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: each GPU has two leased buffers of `count` values, and burn has no work left for them.
        unsafe { communicators.run(collective, &addresses, count) }?;
        drop(buffers);

        if matches!(collective, Collective::Reduce { root } if root != self.rank) {
            return Ok(());
        }
        for (((list, result), specs), device) in lists.iter_mut().zip(results).zip(specs).zip(&self.devices) {
            let mut tensors = fulmen_fused::split(result, specs).into_iter();
            list.extend(parts.iter().map(|&(length, dtype)| match length {
                0 => Tensor::empty([0], (device, dtype)),
                _ => tensors.next().expect("it was joined").cast(dtype),
            }));
        }
        Ok(())
    }

    fn check_root(&self, root: usize) -> Result<()> {
        ensure!(root < self.processes, "root = {root} is no rank; give 0 to {}", self.processes - 1);
        Ok(())
    }
}

impl Interconnect for Nccl {
    fn all_reduce(&self, lists: &mut [Vec<Tensor<1>>]) -> Result<()> {
        self.run(Collective::AllReduce, lists)
    }

    fn reduce(&self, root: usize, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        self.check_root(root)?;
        self.run(Collective::Reduce { root }, slice::from_mut(tensors))
    }

    fn broadcast(&self, root: usize, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        self.check_root(root)?;
        self.run(Collective::Broadcast { root }, slice::from_mut(tensors))
    }
}
