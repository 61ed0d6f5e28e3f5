//! The accelerator, and an open GPU.

use anyhow::{Context, Result, bail};
use burn::tensor::Device;
use fulmen_core::internal::Allocator;
use fulmen_core::{Accelerator, Error, Interconnect, Inventory, Peers, Processor, Seat};

use crate::{MemoryProfile, driver, nccl};

/// The NVIDIA GPUs that `CUDA_VISIBLE_DEVICES` leaves visible.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cuda {
    memory_profile: Option<MemoryProfile>,
}

impl Cuda {
    /// Whether there is a driver and a GPU.
    pub fn is_available() -> bool {
        !driver::gpus().is_empty()
    }

    /// Adds the memory in use on all visible GPUs to each device's stats.
    #[must_use]
    pub fn memory_profile(self, profile: MemoryProfile) -> Self {
        Self { memory_profile: Some(profile) }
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

    fn is_out_of_memory(&self, error: &Error) -> bool {
        Allocator::is_exhausted(error, self.end_step().err())
    }

    fn stats(&self) -> Vec<(String, f64)> {
        let all = || driver::gpus().iter().map(|uuid| driver::read_card(uuid)).collect::<Vec<_>>();
        let profile = self.memory_profile.map(|profile| profile.of(&all())).unwrap_or_default();
        [self.allocator.stats(&self.device), driver::read_card(self.uuid).stats(), profile].concat()
    }
}
