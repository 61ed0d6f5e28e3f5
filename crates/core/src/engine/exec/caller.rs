//! Calls a task's step for one micro-batch, on whichever thread runs that.

use std::sync::Arc;
use std::time::Instant;

use fulmen_autodiff::internal::{Tape, in_scope};

use super::host::StepHost;
use crate::data::AnyBatch;
use crate::engine::device::LocalDevice;
use crate::error::guard;
use crate::model::{AnyModule, Model};
use crate::pipeline::{Activations, AnyStages};
use crate::rng::{RngGuard, RngMode};
use crate::step::{StagesLeft, StepInfo, StepLogs};
use crate::{Step, seed};

pub(super) type StepFn<'a, T> = &'a (dyn Fn(&dyn AnyModule, AnyBatch, &mut Step) -> anyhow::Result<T> + Sync);

/// An error, with the index of the micro-batch that it happened to.
pub(super) type Failure = (usize, anyhow::Error);

/// What the threads of a round share.
pub(super) struct StepCaller<'a> {
    pub(super) info: StepInfo<'a>,
    pub(super) stages: Option<&'a AnyStages>,
    pub(super) rng_mode: RngMode,
    pub(super) host: StepHost,
    pub(super) micro_batches: Vec<MicroBatchInfo>,
}

#[derive(Clone, Copy)]
pub(super) struct MicroBatchInfo {
    pub(super) seed: u64,
    pub(super) items: usize,
}

pub(super) struct StepResult<T> {
    pub(super) output: T,
    pub(super) logs: StepLogs,
    pub(super) tape: Tape,
    /// Whether a check found that the step drew random numbers.
    pub(super) has_drawn: bool,
    pub(super) has_run_stages: bool,
    /// When the step began, after any wait for the generator.
    pub(super) began: Instant,
}

impl StepCaller<'_> {
    /// The first stage's input, if the task has stages, and whether making it drew random numbers.
    pub(super) fn stage_input(
        &self,
        device: &LocalDevice,
        index: usize,
        batch: &AnyBatch,
    ) -> anyhow::Result<(Option<Activations>, bool)> {
        let Some(stages) = self.stages else { return Ok((None, false)) };
        // Seed the input function as an extra stage, so that its draws differ from every real stage's.
        let seed = seed::of_stage(self.micro_batches[index].seed, stages.len());
        let rng = RngGuard::take(&device.device, self.rng_mode, seed);
        Ok((Some(stages.input(batch.as_ref(), self.info.dtype)?), rng.end()))
    }

    /// `next_stage` is the first stage that is left for the step to run, with its input.
    pub(super) fn call<T>(
        &self,
        device: &LocalDevice,
        index: usize,
        model: &Model,
        batch: AnyBatch,
        next_stage: Option<(usize, Activations)>,
        step_fn: StepFn<T>,
    ) -> anyhow::Result<StepResult<T>> {
        let watched = if self.host.overlap.is_some() { model.intercepted_leaves() } else { Vec::new() };
        let (MicroBatchInfo { seed, items }, model) = (self.micro_batches[index], model.module());
        let stages = self.stages.zip(next_stage);
        let mut step = Step {
            info: self.info,
            device: device.for_stage(self.info.stage),
            companions: &device.companions,
            items,
            seed,
            host_rng: None,
            device_rng: RngGuard::take(&device.device, self.rng_mode, seed),
            stages: stages.map(|(stages, (first, input))| StagesLeft { stages, model, first, input }),
            logs: StepLogs::default(),
        };
        let began = Instant::now();
        let host = Arc::new(StepHost { device: index, ..self.host.clone() });
        let (output, tape) = in_scope(host, watched.into_iter().map(|(leaf, _)| leaf), || {
            guard(|| step_fn(model, batch, &mut step))
        });
        let Step { logs, device_rng, stages, .. } = step;
        Ok(StepResult {
            output: output?,
            logs,
            tape,
            has_drawn: device_rng.end(),
            has_run_stages: stages.is_none(),
            began,
        })
    }
}
