//! How the ranks' gradients are combined, and what follows the update.

mod all_reduce;
mod fully_sharded;
mod sharded;

pub(super) use all_reduce::AllReduce;
use anyhow::Result;
use burn::tensor::Device;
pub(super) use fully_sharded::FullySharded;
pub(super) use sharded::ShardedOptimizer;

use super::device::LocalDevice;
use crate::comm::{Group, ReduceBucket};
use crate::error::Error;
use crate::model::Model;
use crate::optim::Phase;
use crate::{Progress, State, Tensors};

/// The part of a training step that involves the other ranks. A strategy supplies its own with
/// [`Strategy::gradient_sync`](crate::Strategy::gradient_sync), and each run gets a new one.
///
/// In each phase of a step the engine calls [`reduce`](Self::reduce), clips, updates the weights, and calls
/// [`after_update`](Self::after_update). Every method is called on all ranks at the same point, also on a rank
/// that had no items, so all may make collectives through [`SyncContext::group`].
#[allow(unused_variables)]
pub trait GradientSync: Send {
    /// The name used in errors, and the key of the saved state.
    fn name(&self) -> &str;

    /// How the ranks' weights and optimizer states relate to each other.
    fn rank_state(&self) -> RankState;

    /// Called before the first update, and again if a checkpoint has changed what is frozen.
    fn prepare(&mut self, ctx: &SyncContext) -> Result<()> {
        Ok(())
    }

    /// Whether this rank keeps a parameter's optimizer state in a phase. Both are indices.
    fn keeps_optimizer_state(&self, phase: usize, parameter: usize) -> bool {
        true
    }

    /// How to sum a bucket beside the running phase's backward pass, if that is possible. What it gives is added
    /// to the result of [`reduce`](Self::reduce), which gets only the rest.
    fn bucket_reducer(&self, ctx: &SyncContext) -> Option<ReduceBucket> {
        None
    }

    /// Turns this process's sums into the sum that it updates with. Under f16 a phase may call this twice. No update
    /// follows if the whole global batch was skipped, or f16 overflowed.
    fn reduce(&mut self, sums: GradientSums, ctx: &SyncContext) -> Result<WeightedSum>;

    /// Follows each phase's update. `updated` has the indices of the parameters that this rank updated, which is
    /// none if it had no gradients. To count steps, count the calls for which [`SyncContext::is_last_phase`] holds.
    fn after_update(&mut self, updated: &[usize], ctx: &mut SyncContext) -> Result<()> {
        Ok(())
    }

    /// The sync's own state for a checkpoint. Only rank 0's is saved, so gather what differs between the ranks.
    /// With [`RankState::Replicated`] it is also called after a failure, and must make no collective.
    fn save(&mut self, ctx: &SyncContext) -> Result<Option<State>> {
        Ok(None)
    }

    /// Gives every rank that state, if there was any, once the weights and optimizers are restored. The number of
    /// ranks may have changed.
    fn load(&mut self, state: &State, ctx: &mut SyncContext) -> Result<()> {
        Ok(())
    }
}

/// How the ranks' training states relate between two steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankState {
    /// All ranks have the same gradients, weights and optimizer state.
    Replicated,
    /// All have the same weights, and each has a part of the gradients and of the optimizer state. Only core
    /// can mark gradients as a shard so far, which clipping needs.
    Sharded,
    /// Each has a part of every weight too.
    FullySharded,
    /// Each has its own gradients, weights and optimizer state, and checkpoints keep them all. Each evaluates its
    /// own weights. Whatever reads a checkpoint's model gets rank 0's.
    Independent,
}

/// What this process's devices have accumulated: the weighted sum of their micro-batches' gradients, and of their
/// changes to buffers such as batch-norm statistics.
pub struct GradientSums {
    /// One for each device that had a micro-batch, and at least one.
    pub(super) per_device: Vec<Tensors>,
    /// The parameters that have a gradient on any rank.
    pub(super) present: Vec<usize>,
    pub(super) own_weight: f64,
    pub(super) total_weight: f64,
}

impl GradientSums {
    /// The sum over this process's devices alone.
    pub fn local(self, ctx: &SyncContext) -> WeightedSum {
        WeightedSum {
            tensors: Tensors::sum(self.per_device, |path| ctx.device_of(path)),
            weight: self.own_weight,
        }
    }

    /// The sum over the whole job. A collective.
    pub fn all_reduce(self, ctx: &SyncContext) -> Result<WeightedSum, Error> {
        let tensors =
            ctx.group.all_reduce_gradients(self.per_device, &self.present, |path| ctx.device_of(path))?;
        Ok(WeightedSum { tensors, weight: self.total_weight })
    }
}

/// A sum over some micro-batches. The engine divides it by the weight, unless that is 0, and removes the loss scale.
pub struct WeightedSum {
    /// The sum for each parameter that has one.
    pub tensors: Tensors,
    /// The weight of those micro-batches together.
    pub weight: f64,
}

/// What a [`GradientSync`] may see and change.
pub struct SyncContext<'a> {
    pub(super) group: &'a Group,
    pub(super) progress: &'a Progress,
    pub(super) model: &'a mut Model,
    pub(super) phases: &'a [Phase],
    pub(super) phase: usize,
    pub(super) devices: &'a [LocalDevice],
    pub(super) device_index: &'a dyn Fn(&str) -> usize,
}

impl<'a> SyncContext<'a> {
    /// The ranks, and the collectives between them.
    pub fn group(&self) -> &'a Group {
        self.group
    }

    /// Where training stands. The running step is not counted yet.
    pub fn progress(&self) -> &'a Progress {
        self.progress
    }

    /// Whether the running phase is the step's last. With one optimizer it always is.
    pub fn is_last_phase(&self) -> bool {
        self.phase + 1 == self.phases.len()
    }

    /// The device that the parameter at `path` lives on.
    pub fn device_of(&self, path: &str) -> &'a Device {
        &self.devices[(self.device_index)(path)].device
    }

    /// What a rank without gradients adds to a bucket, and the device that buckets are summed on.
    fn for_buckets(&self) -> (Tensors, Device) {
        let (mut empty, first) = (Tensors::empty(self.model.layout().clone()), &self.devices[0]);
        empty.use_kernels(first.update_kernels.clone());
        (empty, first.device.clone())
    }

    /// This rank's buffers, and its weights that are not frozen.
    pub fn weights(&self) -> Tensors {
        self.model.tensors(|parameter| parameter.is_trainable() || parameter.is_buffer())
    }

    /// Sets those of this rank's weights and buffers that are in `weights`.
    pub fn set_weights(&mut self, weights: &Tensors) {
        self.model.set_tensors(weights);
    }
}
