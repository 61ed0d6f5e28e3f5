//! What an executor works with, and the part of running a round that all executors share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::caller::{Failure, MicroBatchInfo, StepCaller};
use super::host::StepHost;
use crate::comm::{Meeting, Mesh};
use crate::data::{AnyBatch, Feed, MicroBatch};
use crate::engine::accumulator::WeightedLoss;
use crate::engine::device::LocalDevice;
use crate::engine::overlap::Overlap;
use crate::engine::task::AnyTask;
use crate::error::{Error, Result, refuse};
use crate::model::{AnyModule, Model};
use crate::optim::Phase;
use crate::options::{Options, Precision};
use crate::pipeline::AnyStages;
use crate::rng::{RngGuard, RngMode, RngUse};
use crate::seed::{self, Purpose};
use crate::step::StepInfo;
use crate::timeline::Timeline;
use crate::{Activity, Parameter, Progress, Stage, Step};

/// What the loop gives the engine with each round.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub(crate) task: &'a dyn AnyTask,
    pub(crate) feed: &'a Feed,
    pub(crate) stage: Stage,
    pub(crate) progress: &'a Progress,
}

pub(in crate::engine) struct StepEnv<'a> {
    pub(in crate::engine) inputs: Inputs<'a>,
    pub(in crate::engine) options: &'a Options,
    pub(in crate::engine) mesh: &'a Mesh,
    pub(in crate::engine) devices: &'a [LocalDevice],
    pub(in crate::engine) stages: Option<&'a AnyStages>,
    pub(in crate::engine) meeting: Option<&'a Arc<Meeting>>,
    /// During a forward pass whose gradients are summed beside its backward pass.
    pub(in crate::engine) overlap: Option<Arc<Overlap>>,
    /// Whether a step has [conflicted](fulmen_autodiff::internal::Host::note_conflict) with an intercept.
    pub(in crate::engine) has_conflict: Arc<AtomicBool>,
    /// In training, the running phase.
    pub(in crate::engine) phase: Option<&'a Phase>,
    /// Tells the passes of one step apart.
    pub(in crate::engine) pass: u64,
    pub(in crate::engine) rng_use: &'a mut RngUse,
    pub(in crate::engine) timeline: &'a mut Timeline,
}

/// The outputs of a round, and whether a check found that anything in it drew random numbers.
pub(super) type Attempt<R> = Result<(R, bool), Failure>;

impl<'a> StepEnv<'a> {
    /// The task's training step, with its loss checked and weighted.
    pub(super) fn training_step(
        &self,
    ) -> impl Fn(&dyn AnyModule, AnyBatch, &mut Step) -> anyhow::Result<Option<WeightedLoss>> + use<'a> {
        let task = self.inputs.task;
        move |model, batch, step| WeightedLoss::of(task.train(model, batch, step)?, step.items())
    }

    /// Collates the round's batches and passes them to `attempt`. If steps that ran at the same time turn out to
    /// have drawn random numbers, it undoes their changes to buffers and makes a second attempt: see [`RngUse`].
    pub(super) fn run_round<R>(
        &mut self,
        round: &mut [MicroBatch],
        replicas: &mut [Model],
        attempt: impl Fn(&StepCaller, &mut [Model], Vec<AnyBatch>) -> Attempt<R>,
    ) -> Result<R> {
        // Checking the generator reads a tensor, which would make a device that queues its work wait. Such a device
        // gains nothing from sharing either, since it holds the generator only while it queues.
        let first = &self.devices[0];
        let may_share = round.len().min(self.devices.len()) > 1 && first.processor.is_synchronous();
        let attempt_in = |env: &Self, mode, round: &[MicroBatch], replicas: &mut [Model], batches| {
            if env.has_gathered_with_other_ranks() {
                refuse!(
                    "the forward pass must be repeated, and has already gathered from other ranks; let every step \
                     draw random numbers or none, and neither read batch-norm statistics nor map or differentiate the model in it"
                );
            }
            attempt(&env.caller(round, mode), replicas, batches)
                .map_err(|(index, cause)| env.step_error(&round[index], cause))
        };
        if may_share && *self.rng_use == RngUse::Never {
            let batches = self.collate(round)?;
            let with_buffers = replicas.iter().filter(|replica| replica.layout().has_buffers());
            let buffers: Vec<_> = with_buffers.map(|replica| replica.tensors(Parameter::is_buffer)).collect();
            let rng = RngGuard::take(&first.device, RngMode::ExclusiveChecked, 0);
            let (outputs, _) = attempt_in(self, RngMode::Shared, round, replicas, batches)?;
            if !rng.end() {
                return Ok(outputs);
            }
            replicas.iter_mut().zip(&buffers).for_each(|(replica, old)| replica.reset_buffers(old));
            *self.rng_use = RngUse::Sometimes;
        }
        let checks = may_share && *self.rng_use == RngUse::Unknown;
        let mode = if checks { RngMode::ExclusiveChecked } else { RngMode::Exclusive };
        let batches = self.collate(round)?;
        let (outputs, has_drawn) = attempt_in(self, mode, round, replicas, batches)?;
        if checks {
            // A round that other ranks have taken part in could not be repeated.
            *self.rng_use = if has_drawn || self.has_gathered_with_other_ranks() {
                RngUse::Sometimes
            } else {
                RngUse::Never
            };
        }
        Ok(outputs)
    }

    fn has_gathered_with_other_ranks(&self) -> bool {
        self.meeting.is_some_and(|meeting| meeting.has_gathered_with_other_ranks())
    }

    pub(super) fn synchronizes_batch_norm(&self) -> bool {
        self.options.sync_batchnorm
            && self.inputs.stage == Stage::Fit
            && (!self.mesh.is_alone() || self.devices.len() > 1)
    }

    /// Says which step failed, and on which items.
    pub(super) fn step_error(&self, micro_batch: &MicroBatch, cause: anyhow::Error) -> Error {
        if let Some(Error::Config(mistake)) =
            cause.chain().next().and_then(|outermost| outermost.downcast_ref())
        {
            return Error::Config(mistake.clone());
        }
        // Another rank's failure is not this step's.
        if let Some(Error::Distributed(_)) = cause.downcast_ref() {
            return cause.downcast().unwrap_or_else(Error::Distributed);
        }
        let (position, Inputs { feed, progress, .. }) = (micro_batch.first_position(), self.inputs);
        let at = match self.inputs.stage {
            Stage::Fit => format!(
                "training step {} (epoch {}, from position {position})",
                progress.global_step + 1,
                progress.epoch
            ),
            stage => format!("{stage} step (loader `{}`, from position {position})", feed.loader.name),
        };
        let precision = self.options.precision;
        if precision != Precision::True32 && format!("{cause:#}").to_lowercase().contains("dtype") {
            let advice =
                format!("under precision `{precision}`, cast the model's float inputs to `step.dtype()`");
            return Error::Step { at, cause: cause.context(advice) };
        }
        Error::Step { at, cause }
    }

    fn collate(&mut self, round: &mut [MicroBatch]) -> Result<Vec<AnyBatch>> {
        let batches = self.inputs.feed.collate(round);
        self.timeline.lap(Activity::Data);
        batches
    }

    fn caller(&self, round: &[MicroBatch], rng_mode: RngMode) -> StepCaller<'a> {
        let Inputs { feed, stage, progress, .. } = self.inputs;
        let (purpose, phase) = match self.phase {
            Some(phase) => (Purpose::Training, phase.name.as_str()),
            None => (Purpose::Evaluation, ""),
        };
        let info = StepInfo {
            stage,
            dtype: self.options.precision.compute_dtype(),
            progress,
            phase,
            loader: &feed.loader.name,
            rank: self.mesh.rank(),
            world_size: self.mesh.size(),
        };
        let describe = |micro_batch: &MicroBatch| {
            let position = [progress.global_step, self.pass, micro_batch.first_position()];
            MicroBatchInfo {
                seed: seed::derive(self.options.seed, purpose, &position),
                items: micro_batch.items(),
            }
        };
        StepCaller {
            info,
            stages: self.stages,
            rng_mode,
            host: StepHost {
                recomputes_blocks: self.options.activation_checkpointing,
                synchronizes_batch_norm: self.synchronizes_batch_norm(),
                meeting: self.meeting.cloned(),
                overlap: self.overlap.clone(),
                has_conflict: self.has_conflict.clone(),
                device: 0,
            },
            micro_batches: round.iter().map(describe).collect(),
        }
    }
}
