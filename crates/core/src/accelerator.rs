//! The contract between the trainer and a kind of hardware.

use std::sync::Arc;

use anyhow::Result;
use burn::optim::DynOptimizer;
use burn::tensor::Device;

use crate::update_kernels::{AdamSettings, UpdateKernels};
use crate::{Error, Interconnect, Peers, Seat};

/// A piece of work that may be moved to another thread for the length of a call.
pub type Work<'a> = &'a mut (dyn FnMut() + Send);

/// A kind of hardware. Planning only asks for its inventory; devices open when a run starts.
pub trait Accelerator: Send + Sync {
    /// The name that the `accelerator` option uses.
    fn name(&self) -> &str;

    /// What this machine has. It must not open a device.
    fn inventory(&self) -> Inventory;

    /// Opens one device, once per run.
    fn open(&self, seat: Seat) -> Result<Box<dyn Processor>>;

    /// Joins the open devices of a `fit` that has several. Every process calls this at the same point, and
    /// all must give the same answer. With none, tensors travel through the host.
    fn interconnect(&self, _peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
        Ok(None)
    }
}

/// The devices that a machine offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "device_count")]
pub enum Inventory {
    /// Separate devices, such as GPUs. `devices = "auto"` takes all, and more is an error.
    Devices(usize),
    /// Cores that any number of devices share. `devices = "auto"` is one device with all of them.
    Cores(usize),
}

/// An open device.
#[doc(alias = "device")]
pub trait Processor: Send + Sync {
    /// The burn device, without autodiff.
    fn device(&self) -> Device;

    /// Runs tensor work with this device's share of the machine. Successive calls from one thread
    /// must run on one thread, because burn keys batch-norm updates by thread.
    fn run(&self, work: Work<'_>) {
        work();
    }

    /// [`run`](Self::run), for the work of an optimizer's update.
    fn run_update(&self, work: Work<'_>) {
        self.run(work);
    }

    /// Takes the `stochastic_rounding` option, and says whether the device now rounds 16-bit results at random
    /// itself. If not, the trainer does that to the updates.
    fn round_stochastically(&self, _is_wanted: bool) -> bool {
        false
    }

    /// The bytes of its memory, if it has memory of its own.
    fn capacity(&self) -> Option<u64> {
        None
    }

    /// Whether operations finish before they return, so that reading a tensor waits for nothing.
    fn is_synchronous(&self) -> bool {
        false
    }

    /// A faster Adam or AdamW for f32 weights. Its state must flatten to the same names as burn's, so
    /// that checkpoints move between accelerators.
    fn fused_adam(&self, _settings: &AdamSettings) -> Option<Arc<dyn DynOptimizer>> {
        None
    }

    /// Kernels for the whole update, which take the place of [`fused_adam`](Self::fused_adam). This contract is no
    /// part of the API yet.
    #[doc(hidden)]
    fn update_kernels(&self) -> Option<Arc<dyn UpdateKernels>> {
        None
    }

    /// Marks the end of a step. A device that records operations executes them here.
    fn end_step(&self) -> Result<()> {
        Ok(())
    }

    /// Whether a failed operation shows only when its result, or one that follows from it, is read. This contract is
    /// no part of the API yet.
    #[doc(hidden)]
    fn defers_errors(&self) -> bool {
        false
    }

    /// Whether `error`, which is ending a run, was caused by this device's memory running out.
    fn is_out_of_memory(&self, _error: &Error) -> bool {
        false
    }

    /// Named figures about the device's load and memory.
    fn stats(&self) -> Vec<(String, f64)> {
        Vec::new()
    }
}
