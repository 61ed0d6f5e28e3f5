//! Runs one round of slices: side by side on replicas, or one behind another through a pipeline.

use std::time::Instant;

use super::flow::{self, Flowed, Root};
use super::lanes::{Lane, on_devices};
use crate::data::{AnyBatch, Feed, MicroBatch};
use crate::error::{Error, Result, guard};
use crate::model::{AnyModule, Model};
use crate::options::Precision;
use crate::pipeline::{Activations, AnyStages};
use crate::rng::{RngGuard, RngMode, RngUse};
use crate::seed::{self, Purpose};
use crate::step::{StagesLeft, StepInfo, StepLogs};
use crate::{Activity, Context, Parameter, Stage, Step};

pub(super) struct Round<'a> {
    pub(super) feed: &'a Feed,
    pub(super) slices: &'a mut [MicroBatch],
    /// A pipeline has one, spread over its devices.
    pub(super) replicas: &'a mut [Model],
}

pub(super) trait StepFn<T>:
    Fn(&dyn AnyModule, AnyBatch, &mut Step) -> anyhow::Result<T> + Sync
{
}
impl<T, F: Fn(&dyn AnyModule, AnyBatch, &mut Step) -> anyhow::Result<T> + Sync> StepFn<T> for F {}

/// An error, with the index of the slice that it happened to.
pub(super) type Failure = (usize, anyhow::Error);

/// What a round gave, and whether anything in it was seen to draw from the generator.
pub(super) type Attempt<R> = Result<(R, bool), Failure>;

impl Round<'_> {
    /// Calls `step` for each slice.
    pub(super) fn run<T: Send>(
        &mut self,
        ctx: &mut Context,
        draws: &mut RngUse,
        step: impl StepFn<T>,
    ) -> Result<Vec<(T, StepLogs)>> {
        if ctx.placement.is_some() {
            return Ok(self.flow(ctx, draws, step, None)?.outputs);
        }
        self.share_generator(ctx, draws, |ctx, calls, replicas, batches| {
            let inputs = batches.into_iter().zip(replicas).enumerate();
            let outcomes = on_devices(ctx, inputs, |lane, (slice, (batch, replica))| {
                let call = || {
                    let (input, has_drawn) = calls.input(lane, slice, &batch)?;
                    let entry = input.map(|input| (0, input.on(lane.device_for(calls.setting.stage))));
                    let called = calls.call(lane, slice, replica, batch, entry, &step)?;
                    Ok(Called { has_drawn: has_drawn || called.has_drawn, ..called })
                };
                call().map_err(|cause| (slice, cause))
            });
            let called = outcomes.into_iter().collect::<Result<Vec<_>, _>>()?;
            let has_drawn = called.iter().any(|called| called.has_drawn);
            Ok((called.into_iter().map(|called| (called.output, called.notes)).collect(), has_drawn))
        })
    }

    /// Sends each slice through the pipeline into `step`, and with a `root`, back again.
    pub(super) fn flow<T: Send>(
        &mut self,
        ctx: &mut Context,
        draws: &mut RngUse,
        step: impl StepFn<T>,
        root: Option<Root<'_, T>>,
    ) -> Result<Flowed<T>> {
        self.share_generator(ctx, draws, |ctx, calls, replicas, batches| {
            flow::run(ctx, calls, &replicas[0], batches, &step, root)
        })
    }

    /// Makes one `attempt`, or two when the first shows that the task has begun to draw.
    fn share_generator<R>(
        &mut self,
        ctx: &mut Context,
        draws: &mut RngUse,
        attempt: impl Fn(&Context, &Calls, &mut [Model], Vec<AnyBatch>) -> Attempt<R>,
    ) -> Result<R> {
        // Checking the generator reads a tensor. A device that queues its work would have to wait for
        // that, and has no need to: its turns last only as long as the queueing.
        let may_share = self.slices.len().min(ctx.lanes.len()) > 1 && ctx.lanes[0].processor.is_synchronous();
        let in_manner = |round: &mut Self, ctx: &Context, rng_mode, batches| {
            attempt(ctx, &Calls::new(ctx, round.feed, round.slices, rng_mode), round.replicas, batches)
                .map_err(|(slice, cause)| failed_step(ctx, round.feed, &round.slices[slice], cause))
        };
        if may_share && *draws == RngUse::Never {
            let batches = self.collate(ctx)?;
            let stateful = self.replicas.iter().filter(|replica| replica.layout().has_buffers());
            let buffers: Vec<_> = stateful.map(|replica| replica.tensors(Parameter::is_buffer)).collect();
            let turn = RngGuard::take(ctx.device(), RngMode::ExclusiveChecked, 0);
            let (outputs, _) = in_manner(self, ctx, RngMode::Shared, batches)?;
            if !turn.end() {
                return Ok(outputs);
            }
            self.replicas.iter_mut().zip(&buffers).for_each(|(replica, old)| replica.reset_buffers(old));
            *draws = RngUse::Sometimes;
        }
        let rng_mode = if may_share && *draws == RngUse::Unknown {
            RngMode::ExclusiveChecked
        } else {
            RngMode::Exclusive
        };
        let batches = self.collate(ctx)?;
        let (outputs, has_drawn) = in_manner(self, ctx, rng_mode, batches)?;
        if rng_mode == RngMode::ExclusiveChecked {
            *draws = if has_drawn { RngUse::Sometimes } else { RngUse::Never };
        }
        Ok(outputs)
    }

    fn collate(&mut self, ctx: &mut Context) -> Result<Vec<AnyBatch>> {
        let batches = self.feed.collate(self.slices);
        ctx.timeline.lap(Activity::Data);
        batches
    }
}

/// All that a device's thread needs to call the task for any slice of a round.
pub(super) struct Calls<'a> {
    pub(super) setting: StepInfo<'a>,
    pub(super) chain: Option<&'a AnyStages>,
    pub(super) rng_mode: RngMode,
    pub(super) slices: Vec<SliceFacts>,
}

#[derive(Clone, Copy)]
pub(super) struct SliceFacts {
    pub(super) seed: u64,
    pub(super) items: usize,
}

pub(super) struct Called<T> {
    pub(super) output: T,
    pub(super) notes: StepLogs,
    pub(super) has_drawn: bool,
    pub(super) has_run_stages: bool,
    /// After any wait for the generator.
    pub(super) began: Instant,
}

impl<'a> Calls<'a> {
    fn new(ctx: &'a Context, feed: &'a Feed, slices: &[MicroBatch], rng_mode: RngMode) -> Self {
        let is_training = ctx.stage == Stage::Fit;
        let setting = StepInfo {
            stage: ctx.stage,
            dtype: ctx.options.precision.compute_dtype(),
            progress: &ctx.progress,
            phase: if is_training { ctx.phase() } else { "" },
            loader: &feed.loader.name,
            rank: ctx.rank(),
            world_size: ctx.world_size(),
        };
        let (purpose, phase) =
            if is_training { (Purpose::Training, ctx.phase as u64) } else { (Purpose::Evaluation, 0) };
        let facts = |slice: &MicroBatch| {
            let position = [ctx.progress.global_step, phase, slice.first_position()];
            SliceFacts { seed: seed::derive(ctx.options.seed, purpose, &position), items: slice.items() }
        };
        Self { setting, chain: ctx.chain.as_ref(), rng_mode, slices: slices.iter().map(facts).collect() }
    }

    /// What the first stage takes, if the task has stages, and whether making it was seen to draw.
    pub(super) fn input(
        &self,
        lane: &Lane,
        slice: usize,
        batch: &AnyBatch,
    ) -> anyhow::Result<(Option<Activations>, bool)> {
        let Some(chain) = self.chain else { return Ok((None, false)) };
        // It counts as the stage after the last.
        let turn =
            RngGuard::take(&lane.device, self.rng_mode, seed::of_stage(self.slices[slice].seed, chain.len()));
        Ok((Some(chain.input(batch.as_ref(), self.setting.dtype)?), turn.end()))
    }

    /// `entry` is the first stage that is left for the step to run, with its input.
    pub(super) fn call<T>(
        &self,
        lane: &Lane,
        slice: usize,
        model: &Model,
        batch: AnyBatch,
        entry: Option<(usize, Activations)>,
        step: &impl StepFn<T>,
    ) -> anyhow::Result<Called<T>> {
        let (SliceFacts { seed, items }, model) = (self.slices[slice], model.module());
        let stages = self.chain.zip(entry);
        let mut surroundings = Step {
            setting: self.setting,
            device: lane.device_for(self.setting.stage),
            companions: &lane.companions,
            items,
            seed,
            rng: None,
            turn: RngGuard::take(&lane.device, self.rng_mode, seed),
            stages: stages.map(|(chain, (first, input))| StagesLeft { chain, model, first, input }),
            notes: StepLogs::default(),
        };
        let began = Instant::now();
        let output = guard(|| step(model, batch, &mut surroundings))?;
        let Step { notes, turn, stages, .. } = surroundings;
        Ok(Called { output, notes, has_drawn: turn.end(), has_run_stages: stages.is_none(), began })
    }
}

pub(super) fn failed_step(ctx: &Context, feed: &Feed, slice: &MicroBatch, cause: anyhow::Error) -> Error {
    if let Some(Error::Config(mistake)) = cause.chain().next().and_then(|outermost| outermost.downcast_ref())
    {
        return Error::Config(mistake.clone());
    }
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
