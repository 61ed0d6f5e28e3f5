//! The devices, the model and the optimizers of a run, and what the loop asks of them.
//!
//! An [`Executor`] runs micro-batches on the devices, and a [`GradientSync`] combines the ranks' gradients.
//! `select.rs` chooses both, once. A gradient goes forward, backward and through the sync in `gradients.rs`,
//! and into the weights in `update.rs`. The engine calls no hook and never sees a `Context`.

mod accumulator;
mod buffers;
mod builder;
mod device;
mod divergence;
mod exec;
mod gradients;
mod initial_model;
mod loss_scaling;
mod memory;
mod optimizers;
mod overlap;
mod regrouping;
mod saved;
mod select;
mod sharded_weights;
mod sharding;
mod sync;
mod task;
mod update;
mod weights;

use std::sync::Arc;

pub(crate) use accumulator::{Accumulator, WeightedLoss};
pub(crate) use builder::EngineBuilder;
use burn::tensor::{DType, Device, Tensor};
use device::LocalDevice;
pub(crate) use divergence::Divergence;
pub(crate) use exec::Inputs;
use exec::{Executor, StepEnv};
pub(crate) use initial_model::Origin;
pub(crate) use regrouping::with_batch;
pub(crate) use saved::SavedEngine;
pub(crate) use select::{Parallelism, StrategyParts, check_topology, select};
use sharded_weights::ShardedWeights;
pub use sharding::{Prefetcher, Sharding};
pub use sync::{GradientSums, GradientSync, RankState, SyncContext, WeightedSum};
pub(crate) use task::AnyTask;

use crate::comm::{Group, Meeting, Mesh};
use crate::data::MicroBatch;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::optim::Phase;
use crate::options::Options;
use crate::pipeline::AnyStages;
use crate::predictions::Rows;
use crate::rng::RngUse;
use crate::step::StepLogs;
use crate::timeline::Timeline;
use crate::{Progress, Stage, Tensors};

pub(crate) struct Engine {
    options: Arc<Options>,
    pub(crate) mesh: Mesh,
    /// The replicas that gradients are summed over.
    group: Group,
    pub(crate) devices: Vec<LocalDevice>,
    pub(crate) model: Model,
    stages: Option<AnyStages>,
    /// One for each optimizer. An evaluation has none.
    pub(crate) phases: Vec<Phase>,
    /// The index of the running phase.
    pub(crate) phase: usize,
    /// How often the running pass has already run in this step. It keeps their seeds apart.
    pub(crate) repeat: u64,
    executor: Box<dyn Executor>,
    sync: Box<dyn GradientSync>,
    sharded: Option<Arc<ShardedWeights>>,
    /// Whether gradients may be summed beside the backward pass, if the sync can.
    takes_buckets: bool,
    /// It is saved, since it decides the order in which gradients are added.
    pub(crate) has_given_up_overlap: bool,
    /// Where steps gather across the devices. A pipeline has none.
    meeting: Option<Arc<Meeting>>,
    training_rng_use: RngUse,
    evaluation_rng_use: RngUse,
    pub(crate) timeline: Timeline,
}

impl Engine {
    /// This process's first device, without autodiff.
    pub(crate) fn device(&self) -> &Device {
        &self.devices[0].device
    }

    /// The device that each micro-batch of a round is collated on.
    pub(crate) fn batch_devices(&self, stage: Stage) -> Vec<Device> {
        let indices = self.executor.batch_devices().into_iter();
        indices.map(|index| self.devices[index].for_stage(stage).clone()).collect()
    }

    /// Lets the executor move parameters between devices, and moves their optimizer state after them.
    pub(crate) fn begin_step(&mut self, steps_begun: u64) {
        if self.executor.rebalance(steps_begun, &self.mesh) {
            let device_of = |path: &str| &self.devices[self.executor.device_of(path)];
            self.model.place(&|path| device_of(path).training_device.clone());
            for phase in &mut self.phases {
                phase.move_states(self.model.layout(), |path| &device_of(path).device);
            }
        }
    }

    /// Ends a training step or an evaluation batch. A device that records its operations runs them now.
    pub(crate) fn end_step(&self) -> Result<()> {
        self.devices.iter().try_for_each(|device| device.processor.end_step()).map_err(Error::Device)
    }

    /// The copies of `model` that [`evaluate`](Self::evaluate) runs on.
    pub(crate) fn evaluation_models(&self, model: &Model) -> Vec<Model> {
        self.executor.evaluation_replicas(model, &self.devices)
    }

    /// Runs the task's validation, test or prediction step on each micro-batch of a round.
    pub(crate) fn evaluate(
        &mut self,
        inputs: Inputs,
        round: &mut [MicroBatch],
        replicas: &mut [Model],
    ) -> Result<Vec<(Rows, StepLogs)>> {
        self.begin_round();
        let (executor, mut env) = self.executor_and_env(inputs);
        executor.evaluate(&mut env, round, replicas)
    }

    fn begin_round(&self) {
        self.meeting.iter().for_each(|meeting| meeting.begin_round());
        self.sharded.iter().for_each(|sharded| sharded.release_blocks());
    }

    /// Whether a step of the latest round has gathered across the devices.
    pub(crate) fn has_gathered(&self) -> bool {
        self.meeting.as_ref().is_some_and(|meeting| meeting.has_gathered())
    }

    pub(crate) fn has_independent_ranks(&self) -> bool {
        self.sync.rank_state() == RankState::Independent
    }

    pub(crate) fn may_overlap(&self) -> bool {
        self.takes_buckets || self.sharded.is_some()
    }

    /// The Euclidean norm of `tensors`, unless there are none. For a shard of the gradients it is a collective.
    pub(crate) fn norm(&self, tensors: &Tensors) -> Result<Option<Tensor<1>>> {
        let first = &self.devices[0];
        let mut squares: Vec<_> = first.run(|| tensors.squares(&first.device)).into_iter().collect();
        if tensors.is_partial() {
            // Another rank's hook may still be gathering weights.
            self.sharded.iter().try_for_each(|_| self.mesh.barrier())?;
            self.group.all_reduce_list(&mut squares)?;
        }
        // A GPU's own sum adds in an order that varies, so the ranks would clip by different factors.
        let sum = |squares: Tensor<1>| match &first.update_kernels {
            Some(kernels) if squares.dtype() == DType::F32 => kernels.sum(squares),
            _ => squares.sum(),
        };
        Ok(squares.pop().map(|squares| sum(squares).sqrt()))
    }

    /// The part of a seed that tells the passes of one step apart.
    fn pass(&self, is_training: bool) -> u64 {
        self.repeat << 32 | if is_training { self.phase as u64 } else { 0 }
    }

    fn executor_and_env<'a>(&'a mut self, inputs: Inputs<'a>) -> (&'a mut dyn Executor, StepEnv<'a>) {
        let is_training = inputs.stage == Stage::Fit;
        let pass = self.pass(is_training);
        let env = StepEnv {
            inputs,
            options: &self.options,
            mesh: &self.mesh,
            devices: &self.devices,
            stages: self.stages.as_ref(),
            meeting: self.meeting.as_ref(),
            overlap: None,
            has_conflict: Arc::default(),
            phase: is_training.then(|| &self.phases[self.phase]),
            pass,
            rng_use: if is_training { &mut self.training_rng_use } else { &mut self.evaluation_rng_use },
            timeline: &mut self.timeline,
        };
        (self.executor.as_mut(), env)
    }

    fn call_sync<T>(
        &mut self,
        progress: &Progress,
        call: impl FnOnce(&mut dyn GradientSync, &mut SyncContext) -> anyhow::Result<T>,
    ) -> Result<T> {
        let mut ctx = SyncContext {
            group: &self.group,
            progress,
            model: &mut self.model,
            phases: &self.phases,
            phase: self.phase,
            devices: &self.devices,
            device_index: &|path| self.executor.device_of(path),
        };
        call(self.sync.as_mut(), &mut ctx).map_err(|cause| {
            let hook = format!("the gradient sync `{}`", self.sync.name());
            Error::unwrap_or(cause, |cause| Error::Hook { hook, cause })
        })
    }
}
