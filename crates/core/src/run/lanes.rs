//! Runs one round of slices, each on its own device with its own replica and its own seed.

use burn::tensor::{Device, Distribution, Tensor};

use crate::data::{AnyBatch, Feed, Slice};
use crate::error::{Error, Result, guard, refuse};
use crate::model::{AnyModule, Model};
use crate::options::{Options, Precision};
use crate::seed::{self, Purpose};
use crate::step::{Notes, Setting};
use crate::{Activity, Companions, Context, Parameter, Processor, Stage, Step, Work};

/// One of this process's devices.
pub(crate) struct Lane {
    pub(crate) processor: Box<dyn Processor>,
    pub(crate) device: Device,
    pub(super) training_device: Device,
    pub(super) companions: Companions,
}

impl Lane {
    pub(super) fn new(processor: Box<dyn Processor>, options: &Options) -> Result<Self> {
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
        Ok(Self { processor, device, training_device, companions: Companions::new(dtype) })
    }

    pub(super) fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let (mut work, mut output) = (Some(work), None);
        self.processor.run(&mut || output = work.take().map(|work| work()));
        output.expect("a processor runs its work once")
    }

    pub(super) fn seeded<T: Send>(&self, seed: u64, work: impl FnOnce() -> T + Send) -> T {
        self.run(|| {
            let _turn = seed::take_turn();
            self.device.seed(seed);
            work()
        })
    }

    /// Whether anything has drawn from the generator since it was given `seed`.
    fn has_drawn_since(&self, seed: u64) -> bool {
        let draw = || Tensor::<1>::random([4], Distribution::Default, &self.device).into_data();
        let next = draw();
        self.device.seed(seed);
        next.as_bytes() != draw().as_bytes()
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
    ctx.ranks.strategy.run_replicas(&mut jobs.iter_mut().map(|job| job as Work).collect::<Vec<_>>());
    drop(jobs);
    slots.into_iter().map(|(_, output)| output.expect("a strategy runs every replica once")).collect()
}

/// Whether a task's steps draw from the device's generator, of which a process has only one.
///
/// Steps that draw must take turns, each after its own seed. Steps that have never drawn run at the
/// same time, and the generator is checked afterwards: if one did draw, the round is run again in
/// turns. So the result is always that of taking turns, and only a model that draws pays for it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Draws {
    #[default]
    Unknown,
    Never,
    Sometimes,
}

/// One round's calls of a task's step.
pub(super) struct Round<'a> {
    pub(super) feed: &'a Feed,
    pub(super) slices: &'a mut [Slice],
    pub(super) replicas: &'a mut [Model],
}

pub(super) trait StepFn<T>:
    Fn(&dyn AnyModule, AnyBatch, &mut Step) -> anyhow::Result<T> + Sync
{
}
impl<T, F: Fn(&dyn AnyModule, AnyBatch, &mut Step) -> anyhow::Result<T> + Sync> StepFn<T> for F {}

#[derive(Clone, Copy, PartialEq)]
enum Manner {
    InTurns,
    InTurnsWatching,
    Together,
}

impl Round<'_> {
    pub(super) fn run<T: Send>(
        &mut self,
        ctx: &mut Context,
        draws: &mut Draws,
        step: impl StepFn<T>,
    ) -> Result<Vec<(T, Notes)>> {
        // Checking the generator reads a tensor. A device that queues its work would have to wait for
        // that, and has no need to: its turns last only as long as the queueing.
        let may_share = self.slices.len() > 1 && ctx.lanes[0].processor.is_synchronous();
        if may_share && *draws == Draws::Never {
            if let Some(outputs) = self.try_together(ctx, &step)? {
                return Ok(outputs);
            }
            *draws = Draws::Sometimes;
        }
        let manner =
            if may_share && *draws == Draws::Unknown { Manner::InTurnsWatching } else { Manner::InTurns };
        let batches = self.collate(ctx)?;
        let (outputs, has_drawn) = self.call(ctx, batches, manner, &step)?;
        if manner == Manner::InTurnsWatching {
            *draws = if has_drawn { Draws::Sometimes } else { Draws::Never };
        }
        Ok(outputs)
    }

    fn try_together<T: Send>(
        &mut self,
        ctx: &mut Context,
        step: &impl StepFn<T>,
    ) -> Result<Option<Vec<(T, Notes)>>> {
        const SENTINEL: u64 = 0;
        let batches = self.collate(ctx)?;
        let stateful = self.replicas.iter().filter(|replica| replica.layout().has_buffers());
        let buffers: Vec<_> = stateful.map(|replica| replica.tensors(Parameter::is_buffer)).collect();
        let _turn = seed::take_turn();
        ctx.lanes[0].device.seed(SENTINEL);
        let (outputs, _) = self.call(ctx, batches, Manner::Together, step)?;
        if !ctx.lanes[0].has_drawn_since(SENTINEL) {
            return Ok(Some(outputs));
        }
        self.replicas.iter_mut().zip(&buffers).for_each(|(replica, buffers)| replica.set_tensors(buffers));
        Ok(None)
    }

    fn collate(&mut self, ctx: &mut Context) -> Result<Vec<AnyBatch>> {
        let batches = self.feed.collate(self.slices);
        ctx.timeline.lap(Activity::Data);
        batches
    }

    fn call<T: Send>(
        &mut self,
        ctx: &Context,
        batches: Vec<AnyBatch>,
        manner: Manner,
        step: &impl StepFn<T>,
    ) -> Result<(Vec<(T, Notes)>, bool)> {
        let is_training = ctx.stage == Stage::Fit;
        let setting = Setting {
            stage: ctx.stage,
            dtype: ctx.options.precision.compute_dtype(),
            progress: &ctx.progress,
            phase: if is_training { ctx.phase() } else { "" },
            loader: &self.feed.loader.name,
            rank: ctx.rank(),
            world_size: ctx.world_size(),
        };
        let (purpose, phase) =
            if is_training { (Purpose::Training, ctx.phase as u64) } else { (Purpose::Evaluation, 0) };
        let seed_of = |slice: &Slice| {
            seed::derive(
                ctx.options.seed,
                purpose,
                &[ctx.progress.global_step, phase, slice.first_position()],
            )
        };
        let calls = self
            .slices
            .iter()
            .map(|slice| (seed_of(slice), slice.items()))
            .zip(batches)
            .zip(self.replicas.iter_mut());
        let outcomes = on_devices(ctx, calls, |lane, (((seed, items), batch), replica)| {
            let _turn =
                (manner != Manner::Together).then(seed::take_turn).inspect(|_| lane.device.seed(seed));
            let device = if is_training { &lane.training_device } else { &lane.device };
            let mut surroundings = Step {
                setting,
                device,
                companions: &lane.companions,
                items,
                seed,
                rng: None,
                notes: Notes::default(),
            };
            let output = guard(|| step(replica.module(), batch, &mut surroundings))?;
            Ok((
                (output, surroundings.notes),
                manner == Manner::InTurnsWatching && lane.has_drawn_since(seed),
            ))
        });
        let mut has_drawn = false;
        let outputs = outcomes.into_iter().zip(self.slices.iter()).map(|(outcome, slice)| {
            let (output, drew) = outcome.map_err(|cause| failed_step(ctx, self.feed, slice, cause))?;
            has_drawn |= drew;
            Ok(output)
        });
        Ok((outputs.collect::<Result<_>>()?, has_drawn))
    }
}

pub(super) fn failed_step(ctx: &Context, feed: &Feed, slice: &Slice, cause: anyhow::Error) -> Error {
    let (position, progress) = (slice.first_position(), &ctx.progress);
    let at = match ctx.stage {
        Stage::Fit => format!(
            "training step {} (epoch {}, from position {position})",
            progress.global_step + 1,
            progress.epoch
        ),
        stage => format!("{stage} step (loader `{}`, from position {position})", feed.loader.name),
    };
    let precision = ctx.options.precision;
    if precision != Precision::True32 && format!("{cause:#}").to_lowercase().contains("dtype") {
        let advice =
            format!("under precision `{precision}`, cast the model's float inputs to `step.dtype()`");
        return Error::Step { at, cause: cause.context(advice) };
    }
    Error::Step { at, cause }
}
