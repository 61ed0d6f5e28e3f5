//! This process's devices, and how work reaches them.

use burn::tensor::{Device, StreamId};

use crate::error::{Result, refuse};
use crate::options::Options;
use crate::{Companions, Context, Processor, Stage, Work, seed};

/// One of this process's devices.
pub(crate) struct Lane {
    pub(crate) processor: Box<dyn Processor>,
    pub(crate) device: Device,
    pub(super) training_device: Device,
    pub(super) companions: Companions,
    /// burn would give each new thread a stream of its own, and each stream a memory pool.
    stream: StreamId,
    pub(super) rounds_stochastically: bool,
}

impl Lane {
    pub(super) fn new(processor: Box<dyn Processor>, options: &Options, earlier: &[Self]) -> Result<Self> {
        let (device, precision) = (processor.device(), options.precision);
        let dtype = precision.compute_dtype();
        if !device.supports_dtype(dtype) {
            refuse!(
                "precision = `{precision}` needs {dtype:?}, which this `{}` device lacks; choose another",
                options.accelerator
            );
        }
        let mut training_device = device.clone().autodiff();
        if options.activation_checkpointing {
            training_device = training_device.gradient_checkpointing();
        }
        let is_shared = earlier.iter().any(|lane| lane.device == device);
        let stream = if is_shared { StreamId::allocate() } else { StreamId::current() };
        let rounds_stochastically = processor.round_stochastically(options.stochastic_rounding);
        Ok(Self {
            processor,
            device,
            training_device,
            companions: Companions::new(dtype),
            stream,
            rounds_stochastically,
        })
    }

    pub(super) fn update(&self, work: impl FnOnce() + Send) {
        let mut work = Some(work);
        self.processor.run_update(&mut || work.take().map_or((), |work| self.stream.executes(work)));
    }

    pub(crate) fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let (mut work, mut output) = (Some(work), None);
        self.processor.run(&mut || output = work.take().map(|work| self.stream.executes(work)));
        output.expect("a processor runs its work once")
    }

    pub(super) fn seeded<T: Send>(&self, seed: u64, work: impl FnOnce() -> T + Send) -> T {
        self.run(|| {
            let _turn = seed::lock_generator();
            self.device.seed(seed);
            work()
        })
    }

    pub(super) fn device_for(&self, stage: Stage) -> &Device {
        if stage == Stage::Fit { &self.training_device } else { &self.device }
    }
}

/// Runs `work` once for each input, input `i` on device `i`.
pub(super) fn on_devices<I: Send, O: Send>(
    ctx: &Context,
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(&Lane, I) -> O + Sync,
) -> Vec<O> {
    let mut slots: Vec<_> = inputs.into_iter().map(|input| (Some(input), None)).collect();
    let work = &work;
    let jobs = slots.iter_mut().zip(&ctx.lanes).map(|((input, output), lane)| {
        move || *output = input.take().map(|input| lane.run(|| work(lane, input)))
    });
    let mut jobs: Vec<_> = jobs.collect();
    ctx.strategy.run_replicas(&mut jobs.iter_mut().map(|job| job as Work).collect::<Vec<_>>());
    drop(jobs);
    slots.into_iter().map(|(_, output)| output.expect("a strategy runs every replica once")).collect()
}
