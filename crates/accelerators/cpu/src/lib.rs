//! Fulmen's CPU accelerator, on burn's Flex backend.
//!
//! ```
//! let trainer = fulmen_core::Trainer::on(fulmen_cpu::Cpu).max_epochs(10).build()?;
//! # Ok::<(), fulmen_core::Error>(())
//! ```

mod stats;
mod update;

use std::num::NonZero;
use std::sync::{Arc, Mutex, PoisonError};

use burn::optim::DynOptimizer;
use burn::tensor::Device;
use fulmen_core::internal::{FusedRule, UpdateKernels};
use fulmen_core::optim::AdamSettings;
use fulmen_core::{Accelerator, Inventory, Processor, Seat, Work};
use rayon::{ThreadPool, ThreadPoolBuilder};

/// The CPU. A device is an equal share of the cores that this process may use, and at least one thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

impl Accelerator for Cpu {
    fn name(&self) -> &str {
        "cpu"
    }

    fn inventory(&self) -> Inventory {
        Inventory::Cores(cores())
    }

    fn open(&self, seat: Seat) -> anyhow::Result<Box<dyn Processor>> {
        // A caller inside rayon needs a separate pool too. While its step waited for an operation, its thread
        // could steal another of the caller's runs, which would then deadlock on the random generator's lock.
        let is_inside_rayon = rayon::current_thread_index().is_some();
        let needs_pool = seat.among > 1 || is_inside_rayon;
        let pool = ThreadPoolBuilder::new()
            .num_threads((cores() / seat.among).max(1))
            .thread_name(move |thread| format!("fulmen-cpu{}-{thread}", seat.index));
        Ok(Box::new(CpuDevice {
            pool: needs_pool.then(|| pool.build()).transpose()?,
            updates_on_all_cores: seat.in_process == seat.among && !is_inside_rayon,
            meter: stats::Meter::new(),
        }))
    }
}

struct CpuDevice {
    /// `None` for a device with all the cores, which works on the caller's thread and rayon's global pool.
    pool: Option<ThreadPool>,
    /// One device runs the optimizer step for the process, so it can use the idle devices' cores.
    updates_on_all_cores: bool,
    meter: stats::Meter,
}

impl Processor for CpuDevice {
    fn device(&self) -> Device {
        Device::flex()
    }

    fn run(&self, work: Work<'_>) {
        let Some(pool) = &self.pool else { return work() };
        // `install` would pick any of the pool's threads, and `Processor::run` must always use the same one.
        let work = Mutex::new(work);
        pool.broadcast(|thread| {
            if thread.index() == 0 {
                work.lock().unwrap_or_else(PoisonError::into_inner)();
            }
        });
    }

    fn run_update(&self, work: Work<'_>) {
        if self.updates_on_all_cores { work() } else { self.run(work) }
    }

    fn is_synchronous(&self) -> bool {
        true
    }

    fn fused_adam(&self, settings: &AdamSettings) -> Option<Arc<dyn DynOptimizer>> {
        Some(FusedRule::Adam(*settings).on(Arc::new(update::Kernels)))
    }

    fn update_kernels(&self) -> Option<Arc<dyn UpdateKernels>> {
        Some(Arc::new(update::Kernels))
    }

    fn stats(&self) -> Vec<(String, f64)> {
        self.meter.read()
    }
}
