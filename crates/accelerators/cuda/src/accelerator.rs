//! The accelerator, and an open GPU.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use burn::tensor::Device;
use fulmen_core::internal::{Allocator, MultiTensor, UpdateKernels};
use fulmen_core::{Accelerator, Error, Interconnect, Inventory, Peers, Processor, Seat};

use crate::driver::{self, Driver, Version};
use crate::toolkit::Toolkit;
use crate::{MemoryProfile, nccl, nvml, peer, runtime};

/// The NVIDIA GPUs that `CUDA_VISIBLE_DEVICES` leaves visible.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cuda {
    memory_profile: Option<MemoryProfile>,
    allows_tf32: bool,
}

impl Cuda {
    /// Whether there is a driver and a GPU.
    pub fn is_available() -> bool {
        Driver::here().is_ok()
    }

    /// Adds the memory in use on all visible GPUs to each device's stats.
    #[must_use]
    pub fn memory_profile(self, profile: MemoryProfile) -> Self {
        Self { memory_profile: Some(profile), ..self }
    }

    /// Lets f32 matrix products and convolutions run on tensor cores, which keep 10 bits of each factor's
    /// mantissa. The first use of a GPU decides this for the whole process.
    #[must_use]
    pub fn allow_tf32(self, is_allowed: bool) -> Self {
        Self { allows_tf32: is_allowed, ..self }
    }

    fn start(&self, index: usize, gpu: &driver::Gpu) {
        let has_tf32 = runtime::start(index, gpu, self.allows_tf32);
        if has_tf32 && !self.allows_tf32 {
            tracing::warn!(
                "f32 products on GPU {index} may round to TF32, since it was first used with that allowed; \
                 let the trainer use it first, or accept this with `Cuda::allow_tf32`"
            );
        } else if self.allows_tf32 && !has_tf32 {
            tracing::warn!("`allow_tf32` does nothing: GPU {index} lacks TF32, or was first used without it");
        }
    }
}

impl Accelerator for Cuda {
    fn name(&self) -> &str {
        "cuda"
    }

    fn inventory(&self) -> Inventory {
        Inventory::Devices(Driver::here().map_or(0, |driver| driver.gpus.len()))
    }

    fn open(&self, Seat { index, .. }: Seat) -> Result<Box<dyn Processor>> {
        let refuse = |reason: String| Error::Config(format!("accelerator = `cuda` {reason}"));
        let driver = Driver::here().map_err(|cause| refuse(format!("cannot start: {cause}")))?;
        let (gpu, folder) = (driver.gpu(index)?, cubecl::cuda::install::cuda_path());
        let build = Version::from_number(cudarc::driver::sys::CUDA_VERSION);
        if let Some(obstacle) =
            (Toolkit { build, nvrtc: runtime::nvrtc(), folder: folder.as_deref() }).obstacle(driver.version)
        {
            bail!(refuse(obstacle));
        }
        // Otherwise a read copies its bytes only when they are first used, and an update in place may come first.
        burn_std::set_runtime_kind(burn_std::RuntimeKind::Async);
        self.start(index, gpu);
        let (device, failed) = (Device::cuda(index), || format!("cannot open CUDA device {index}"));
        device.sync().with_context(failed)?;
        peer::open(index).with_context(failed)?;
        fulmen_cubecl::register(&device, peer::receive);
        Ok(Box::new(Gpu {
            device,
            has_one_stream: runtime::has_one_stream(index),
            driver,
            uuid: &gpu.uuid,
            allocator: Allocator::default(),
            memory_profile: self.memory_profile,
        }))
    }

    fn interconnect(&self, peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
        let is_unordered = |seat: &&Seat| peers.world_size > 1 && !runtime::has_one_stream(seat.index);
        if let Some(Seat { index, .. }) = peers.seats.iter().find(is_unordered) {
            bail!(Error::Config(format!(
                "the program used GPU {index} before the trainer did, so a sum between processes could read unfinished \
                 gradients; create earlier tensors on the CPU, or in `configure_model`"
            )));
        }
        nccl::connect(peers)
    }
}

struct Gpu {
    device: Device,
    has_one_stream: bool,
    driver: &'static Driver,
    uuid: &'static str,
    allocator: Allocator,
    memory_profile: Option<MemoryProfile>,
}

impl Processor for Gpu {
    fn device(&self) -> Device {
        self.device.clone()
    }

    fn capacity(&self) -> Option<u64> {
        let card = nvml::read_card(self.uuid);
        Some(card.used_bytes? + card.free_bytes?)
    }

    fn update_kernels(&self) -> Option<Arc<dyn UpdateKernels>> {
        Some(Arc::new(MultiTensor))
    }

    fn end_step(&self) -> Result<()> {
        // Otherwise the thread that writes a checkpoint could read weights whose update is still running.
        if self.has_one_stream { self.device.flush() } else { self.device.sync() }
            .context("the CUDA device failed")
    }

    fn defers_errors(&self) -> bool {
        true
    }

    fn is_out_of_memory(&self, error: &Error) -> bool {
        Allocator::is_exhausted(error, self.end_step().err())
    }

    fn stats(&self) -> Vec<(String, f64)> {
        let all = || self.driver.gpus.iter().map(|gpu| nvml::read_card(&gpu.uuid)).collect::<Vec<_>>();
        let profile = self.memory_profile.map(|profile| profile.of(&all())).unwrap_or_default();
        [self.allocator.stats(&self.device), nvml::read_card(self.uuid).stats(), profile].concat()
    }
}
