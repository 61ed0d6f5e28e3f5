//! An executor's devices, as the trainer sees them.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Result, bail};
use burn::tensor::distributed::{ReduceOperation, all_reduce};
use burn::tensor::{Device, Tensor};
use fulmen_core::internal::{MultiTensor, UpdateKernels};
use fulmen_core::{Error, Interconnect, Peers, Processor, Work};

use crate::fused::LazyKernels;
use crate::recorder::{DynRecorder, Recorder};
use crate::router::lock;
use crate::server::Server;
use crate::{Executor, OutOfMemory};

/// The devices of one executor. Clones are the same machine.
///
/// Its tensors stay usable after it is dropped. Once they are gone too, a later machine takes over its devices.
#[derive(Clone)]
pub struct Machine(Arc<Shared>);

struct Shared {
    server: Arc<Server>,
    has_fused_operations: bool,
    /// The indices of the open devices, in the order in which they were opened.
    open: Mutex<Vec<usize>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.server.recorder.lock().forget_programs();
    }
}

impl Machine {
    /// Starts to serve the executor's devices.
    pub fn start(executor: impl Executor) -> Result<Self> {
        let has_fused_operations = executor.has_fused_operations();
        let server = Server::lease(executor.devices(), Box::new(Recorder::new(executor)))?;
        Ok(Self(Arc::new(Shared { server, has_fused_operations, open: Mutex::default() })))
    }

    /// Opens the device at `index`.
    pub fn open(&self, index: usize) -> Result<LazyDevice> {
        let device = self.0.server.connect(index)?;
        // The device may have served another executor before.
        let kernels = self.0.has_fused_operations.then(|| Arc::new(LazyKernels::new(&device)) as _);
        fulmen_fused::register(&device, kernels);
        lock(&self.0.open).push(index);
        Ok(LazyDevice { machine: self.clone(), index, device })
    }

    /// Sums over the open devices with the executor's all-reduce. It cannot reach another process.
    pub fn interconnect(&self, peers: &Peers) -> Option<Box<dyn Interconnect>> {
        (peers.world_size == 1).then(|| Box::new(self.clone()) as _)
    }

    fn catch_up(&self) -> Result<()> {
        let open = lock(&self.0.open).clone();
        self.0.server.catch_up(open)
    }

    fn recorder(&self) -> MutexGuard<'_, Box<dyn DynRecorder>> {
        self.0.server.recorder.lock()
    }
}

impl Interconnect for Machine {
    fn all_reduce(&self, lists: &mut [Vec<Tensor<1>>]) -> Result<()> {
        let devices: Vec<_> = lists.iter().filter_map(|list| list.first()).map(Tensor::device).collect();
        for list in lists {
            let sum = |tensor| all_reduce(tensor, ReduceOperation::Sum, devices.clone()).resolve();
            // Each sum is a message of its own, so they are joined.
            *list = fulmen_fused::as_flat(std::mem::take(list), sum);
        }
        // A read on one device must find the others' parts of the sum.
        self.catch_up()
    }

    fn reduce(&self, _: usize, _: &mut Vec<Tensor<1>>) -> Result<()> {
        bail!("lazy devices have no links between processes")
    }

    fn broadcast(&self, _: usize, _: &mut Vec<Tensor<1>>) -> Result<()> {
        bail!("lazy devices have no links between processes")
    }
}

/// An open device of a [`Machine`]. Its operations run at the end of the step, or when one is read.
#[doc(alias = "LazyTensor")]
pub struct LazyDevice {
    machine: Machine,
    index: usize,
    device: Device,
}

impl LazyDevice {
    /// Marks the operations of `work` as an optimizer's update.
    pub fn as_update(&self, work: Work<'_>) {
        let mark = |is_updating| {
            // The end of the step reports a broken server.
            let _ = self.machine.0.server.catch_up([self.index]);
            self.machine.recorder().tape(self.index).is_updating = is_updating;
        };
        mark(true);
        work();
        mark(false);
    }
}

impl Processor for LazyDevice {
    fn device(&self) -> Device {
        self.device.clone()
    }

    fn update_kernels(&self) -> Option<Arc<dyn UpdateKernels>> {
        self.machine.0.has_fused_operations.then(|| Arc::new(MultiTensor) as _)
    }

    /// The first open device ends the step for all devices. An error belongs to this step if its graph was
    /// just compiled, and may otherwise belong to the previous step.
    fn end_step(&self) -> Result<()> {
        if lock(&self.machine.0.open)[0] != self.index {
            return Ok(());
        }
        self.machine.catch_up()?;
        self.machine.recorder().end_step()
    }

    fn is_out_of_memory(&self, error: &Error) -> bool {
        OutOfMemory::caused(error)
    }

    /// The counts are the whole machine's.
    fn stats(&self) -> Vec<(String, f64)> {
        self.machine.recorder().stats(self.index)
    }
}

impl Drop for LazyDevice {
    fn drop(&mut self) {
        let mut open = lock(&self.machine.0.open);
        if let Some(position) = open.iter().position(|&index| index == self.index) {
            open.remove(position);
        }
    }
}
