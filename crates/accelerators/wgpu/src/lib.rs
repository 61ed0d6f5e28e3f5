//! Fulmen's accelerator for Vulkan, Metal and DirectX 12 GPUs, on burn's wgpu backend with fusion and
//! autotuning.
//!
//! The crate is empty without its `backend` feature. The `wgpu` feature of `fulmen` turns that on.
#![cfg(feature = "backend")]

mod adapters;
mod runtime;
mod tuning;

use std::num::NonZero;
use std::sync::Arc;

use anyhow::{Context, Result};
use burn::tensor::{Device, DeviceKind, Tensor};
use fulmen_core::internal::{Allocator, MultiTensor, UpdateKernels};
use fulmen_core::{Accelerator, Error, Inventory, Processor, Seat};

use crate::adapters::Adapters;
use crate::runtime::Runtime;

/// The machine's GPUs. Without one it is the driver's software adapter, which any number of devices
/// can share.
///
/// Only the fastest kind of GPU counts: an integrated one would hold a discrete one back at each step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wgpu;

impl Wgpu {
    /// Whether there is a GPU that wgpu can drive. A software adapter does not count.
    pub fn is_available() -> bool {
        matches!(Adapters::here(), Adapters::Gpus(_))
    }
}

impl Accelerator for Wgpu {
    fn name(&self) -> &str {
        "wgpu"
    }

    fn inventory(&self) -> Inventory {
        match Adapters::here() {
            Adapters::Gpus(gpus) => Inventory::Devices(gpus.len()),
            Adapters::Software => {
                Inventory::Cores(std::thread::available_parallelism().map_or(1, NonZero::get))
            }
            Adapters::None => Inventory::Devices(0),
        }
    }

    fn open(&self, Seat { index, .. }: Seat) -> Result<Box<dyn Processor>> {
        let kind = match Adapters::here() {
            Adapters::Gpus(gpus) => gpus.get(index).cloned(),
            Adapters::Software => Some(DeviceKind::Cpu),
            Adapters::None => None,
        };
        let runtime = kind.context("there is no such adapter").and_then(Runtime::of);
        let runtime = runtime.with_context(|| format!("cannot open wgpu device {index}"))?;
        fulmen_cubecl::register(&runtime.device, Tensor::to_device);
        Ok(Box::new(Gpu { runtime, allocator: Allocator::default() }))
    }
}

struct Gpu {
    runtime: Arc<Runtime>,
    allocator: Allocator,
}

impl Processor for Gpu {
    fn device(&self) -> Device {
        self.runtime.device.clone()
    }

    fn update_kernels(&self) -> Option<Arc<dyn UpdateKernels>> {
        Some(Arc::new(MultiTensor))
    }

    fn end_step(&self) -> Result<()> {
        self.runtime.submit().context("the wgpu device failed")
    }

    fn defers_errors(&self) -> bool {
        true
    }

    fn is_out_of_memory(&self, error: &Error) -> bool {
        Allocator::is_exhausted(error, self.runtime.submit().err())
    }

    fn stats(&self) -> Vec<(String, f64)> {
        self.allocator.stats(&self.runtime.device)
    }
}
