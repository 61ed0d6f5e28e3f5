//! How a process runs a round of micro-batches on its devices.

mod caller;
mod env;
mod host;
mod pipeline;
mod replicas;

pub(crate) use env::Inputs;
pub(super) use env::StepEnv;
pub(super) use pipeline::PipelineExecutor;
pub(super) use replicas::{ReplicaExecutor, RunReplicas};

use super::accumulator::{Accumulator, Scaling, WeightedLoss};
use super::device::LocalDevice;
use crate::comm::Mesh;
use crate::data::MicroBatch;
use crate::error::Result;
use crate::model::{AnyModule, Model};
use crate::optim::Phase;
use crate::options::Options;
use crate::pipeline::AnyStages;
use crate::predictions::Rows;
use crate::step::StepLogs;

/// Decides where a process's parameters live, and runs the task's steps there. It makes no collective. The defaults
/// keep the whole model on the first device.
#[allow(unused_variables)]
pub(super) trait Executor: Send {
    /// For each micro-batch of a full round, the index of the device that gets its batch and runs the task's step.
    fn batch_devices(&self) -> Vec<usize>;

    /// Assigns the parameters of a new module to the devices, before they have values.
    fn partition(
        &mut self,
        module: &dyn AnyModule,
        stages: Option<&AnyStages>,
        options: &Options,
        devices: &[LocalDevice],
    ) -> Result<()> {
        Ok(())
    }

    /// The index of the device that the parameter at `path` lives on.
    fn device_of(&self, path: &str) -> usize {
        0
    }

    /// Moves each parameter of a module that was built on the first device to its own.
    fn place(&self, module: Box<dyn AnyModule>, devices: &[LocalDevice]) -> Box<dyn AnyModule> {
        module
    }

    /// The last step in building the model. If the caller supplied it (`is_given`), it may be on any device.
    fn finish_model(&self, model: Model, is_given: bool, devices: &[LocalDevice]) -> Result<Model>;

    /// Called before each training step, with its number since the run began or resumed. It says whether
    /// [`device_of`](Self::device_of) may have changed.
    fn rebalance(&mut self, steps_begun: u64, mesh: &Mesh) -> bool {
        false
    }

    /// Gets the model's weights to where the coming phase needs them.
    fn prepare_step(&self, model: &mut Model, devices: &[LocalDevice]) {}

    /// Replicas for rounds of up to so many `micro_batches`, in which only the parameters of `phase` get gradients.
    fn accumulator(
        &self,
        model: &Model,
        phase: &Phase,
        devices: &[LocalDevice],
        micro_batches: usize,
        scaling: Scaling,
    ) -> Accumulator;

    /// Runs the training step on each micro-batch. An executor may run the backward passes here too.
    fn forward(
        &mut self,
        env: &mut StepEnv,
        round: &mut [MicroBatch],
        accumulator: &mut Accumulator,
    ) -> Result<Vec<(Option<WeightedLoss>, StepLogs)>>;

    /// Finishes the round. Its gradients and its changes to buffers are then in the accumulator.
    fn backward(
        &self,
        env: &mut StepEnv,
        round: &[MicroBatch],
        losses: &[Option<WeightedLoss>],
        accumulator: &mut Accumulator,
    ) -> Result<()>;

    fn evaluation_replicas(&self, model: &Model, devices: &[LocalDevice]) -> Vec<Model>;

    /// Runs the validation, test or prediction step on each micro-batch.
    fn evaluate(
        &self,
        env: &mut StepEnv,
        round: &mut [MicroBatch],
        replicas: &mut [Model],
    ) -> Result<Vec<(Rows, StepLogs)>>;
}
