//! wgpu with burn's operations and optimizers alone, to measure Fulmen's kernels against.

use fulmen::accelerators::Wgpu;
use fulmen::prelude::*;
use fulmen::{Accelerator, Inventory, Processor, Seat};

/// It takes the kernels from the device, so nothing else in the process may be using them.
pub(crate) struct Unfused;

impl Accelerator for Unfused {
    fn name(&self) -> &str {
        "unfused"
    }

    fn inventory(&self) -> Inventory {
        Wgpu.inventory()
    }

    fn open(&self, seat: Seat) -> Result<Box<dyn Processor>> {
        let gpu = Wgpu.open(seat)?;
        fulmen_fused::register(&gpu.device(), None);
        Ok(Box::new(WithoutKernels(gpu)))
    }
}

struct WithoutKernels(Box<dyn Processor>);

impl Processor for WithoutKernels {
    fn device(&self) -> Device {
        self.0.device()
    }

    fn end_step(&self) -> Result<()> {
        self.0.end_step()
    }

    fn stats(&self) -> Vec<(String, f64)> {
        self.0.stats()
    }
}
