//! One of this process's open devices, and how work runs on it.

use std::sync::Arc;

use burn::tensor::{Device, StreamId};

use crate::error::{Result, refuse};
use crate::options::Options;
use crate::update_kernels::UpdateKernels;
use crate::{Companions, Processor, Stage, seed};

pub(crate) struct LocalDevice {
    pub(crate) processor: Box<dyn Processor>,
    pub(super) update_kernels: Option<Arc<dyn UpdateKernels>>,
    pub(super) device: Device,
    /// The same with autodiff.
    pub(super) training_device: Device,
    pub(super) companions: Companions,
    /// burn would give each new thread a stream of its own, and each stream a memory pool.
    stream: StreamId,
    pub(crate) rounds_stochastically: bool,
}

impl LocalDevice {
    pub(super) fn new(
        processor: Box<dyn Processor>,
        options: &Options,
        is_sharded: bool,
        earlier: &[Self],
    ) -> Result<Self> {
        let (device, precision) = (processor.device(), options.precision);
        let dtype = precision.compute_dtype();
        if !device.supports_dtype(dtype) {
            refuse!(
                "precision = `{precision}` needs {dtype:?}, which this `{}` device lacks; choose another",
                options.accelerator
            );
        }
        let mut training_device = device.clone().autodiff();
        // Only then can burn get a gathered weight again, in place of keeping it for the backward pass.
        if options.activation_checkpointing || is_sharded {
            training_device = training_device.gradient_checkpointing();
        }
        let is_shared = earlier.iter().any(|other| other.device == device);
        let stream = if is_shared { StreamId::allocate() } else { StreamId::current() };
        let rounds_stochastically = processor.round_stochastically(options.stochastic_rounding);
        Ok(Self {
            update_kernels: processor.update_kernels(),
            processor,
            device,
            training_device,
            companions: Companions::new(dtype),
            stream,
            rounds_stochastically,
        })
    }

    pub(super) fn run_update(&self, work: impl FnOnce() + Send) {
        let mut work = Some(work);
        self.processor.run_update(&mut || work.take().map_or((), |work| self.stream.executes(work)));
    }

    pub(super) fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let (mut work, mut output) = (Some(work), None);
        self.processor.run(&mut || output = work.take().map(|work| self.stream.executes(work)));
        output.expect("a processor runs its work once")
    }

    pub(super) fn seeded<T: Send>(&self, seed: u64, work: impl FnOnce() -> T + Send) -> T {
        self.run(|| {
            let _lock = seed::lock_generator(&self.device);
            self.device.seed(seed);
            work()
        })
    }

    pub(super) fn for_stage(&self, stage: Stage) -> &Device {
        if stage == Stage::Fit { &self.training_device } else { &self.device }
    }
}
