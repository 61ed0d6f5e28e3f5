//! The accelerator, and an open GPU.

use anyhow::{Context, Result, bail};
use burn::tensor::Device;
use fulmen_core::internal::Allocator;
use fulmen_core::{Accelerator, Error, Interconnect, Inventory, Peers, Processor, Seat};

use crate::{MemoryProfile, driver, nccl, runtime};

/// The NVIDIA GPUs that `CUDA_VISIBLE_DEVICES` leaves visible.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cuda {
    memory_profile: Option<MemoryProfile>,
    allows_tf32: bool,
}

impl Cuda {
    /// Whether there is a driver and a GPU.
    pub fn is_available() -> bool {
        !driver::gpus().is_empty()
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

    fn start(&self, index: usize) {
        let has_tf32 = runtime::start(index, self.allows_tf32);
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
        Inventory::Devices(driver::gpus().len())
    }

    fn open(&self, Seat { index, .. }: Seat) -> Result<Box<dyn Processor>> {
        let uuid = driver::gpu(index)?;
        if !driver::has_kernel_compiler() {
            let fix = "install the CUDA toolkit, or put it on LD_LIBRARY_PATH";
            bail!(Error::Config(format!("accelerator = `cuda` finds no libnvrtc; {fix}")));
        }
        // burn would panic when it compiled the first kernel.
        if cubecl::cuda::install::cuda_path().is_none() {
            let fix = "install the CUDA toolkit, or set CUDA_PATH to it";
            bail!(Error::Config(format!("accelerator = `cuda` finds no CUDA headers; {fix}")));
        }
        // Otherwise a read copies its bytes only when they are first used, and an update in place may come first.
        burn_std::set_runtime_kind(burn_std::RuntimeKind::Async);
        self.start(index);
        let device = Device::cuda(index);
        device.sync().with_context(|| format!("cannot open CUDA device {index}"))?;
        Ok(Box::new(Gpu {
            device,
            uuid,
            allocator: Allocator::default(),
            memory_profile: self.memory_profile,
        }))
    }

    fn interconnect(&self, peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
        nccl::connect(peers)
    }
}

struct Gpu {
    device: Device,
    uuid: &'static str,
    allocator: Allocator,
    memory_profile: Option<MemoryProfile>,
}

impl Processor for Gpu {
    fn device(&self) -> Device {
        self.device.clone()
    }

    fn capacity(&self) -> Option<u64> {
        let card = driver::read_card(self.uuid);
        Some(card.used_bytes? + card.free_bytes?)
    }

    fn end_step(&self) -> Result<()> {
        self.device.flush().context("the CUDA device failed")
    }

    fn defers_errors(&self) -> bool {
        true
    }

    fn is_out_of_memory(&self, error: &Error) -> bool {
        Allocator::is_exhausted(error, self.end_step().err())
    }

    fn stats(&self) -> Vec<(String, f64)> {
        let all = || driver::gpus().iter().map(|uuid| driver::read_card(uuid)).collect::<Vec<_>>();
        let profile = self.memory_profile.map(|profile| profile.of(&all())).unwrap_or_default();
        [self.allocator.stats(&self.device), driver::read_card(self.uuid).stats(), profile].concat()
    }
}
