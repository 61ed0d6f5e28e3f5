//! Pipeline parallelism within a process: one replica, whose stages are spread over the devices. The micro-batches
//! of a round, here also called chunks, follow each other through them.

mod threads;
mod worker;

use std::time::Duration;

use threads::RoundOutput;
use worker::{LossFn, Pipeline};

use super::caller::StepFn;
use super::{Executor, StepEnv};
use crate::Topology;
use crate::comm::Mesh;
use crate::data::MicroBatch;
use crate::engine::accumulator::{Accumulator, Scaling, WeightedLoss};
use crate::engine::device::LocalDevice;
use crate::error::Result;
use crate::model::{AnyModule, Model};
use crate::optim::Phase;
use crate::options::{Balance, Options, Precision, Recompute};
use crate::pipeline::{AnyStages, Placement};
use crate::predictions::Rows;
use crate::step::StepLogs;

/// The step that a balance by time measures. The first compiles kernels and warms caches.
const TIMED_STEP: u64 = 2;

pub(in crate::engine) struct PipelineExecutor {
    placement: Placement,
    devices: usize,
    chunks: usize,
    precision: Precision,
    balances_by_time: bool,
    /// The time in each stage, during the step that measures it.
    stage_times: Option<Vec<Duration>>,
}

impl PipelineExecutor {
    pub(in crate::engine) fn new(topology: &Topology, options: &Options) -> Self {
        let devices = topology.devices_per_process;
        Self {
            placement: Placement::default(),
            devices,
            chunks: options.pipeline_chunks.unwrap_or(4 * devices),
            precision: options.precision,
            balances_by_time: options.pipeline_balance == Some(Balance::Time),
            stage_times: None,
        }
    }

    /// Sends each chunk through the stages into `step_fn`, and with a `loss_fn`, back again.
    fn run_steps<T: Send>(
        &self,
        env: &mut StepEnv,
        round: &mut [MicroBatch],
        replicas: &mut [Model],
        step_fn: StepFn<T>,
        loss_fn: Option<LossFn<T>>,
    ) -> Result<RoundOutput<T>> {
        let (devices, options, phase) = (env.devices, env.options, env.phase);
        env.run_round(round, replicas, |caller, replicas, batches| {
            let parameters = &replicas[0].layout().parameters;
            let is_trained =
                |index: usize| parameters[index].is_trainable() && phase.is_some_and(|it| it.owns(index));
            let trained = (0..parameters.len()).filter(|&index| is_trained(index));
            let pipeline = Pipeline {
                caller,
                stages: caller.stages.expect("a pipeline has stages"),
                placement: &self.placement,
                recompute: options.pipeline_recompute.unwrap_or(Recompute::Never),
                first_trained: trained.map(|index| self.placement.stage_of(parameters[index].path())).min(),
                is_timed: loss_fn.is_some() && self.stage_times.is_some(),
            };
            threads::run(&pipeline, devices, &replicas[0], &is_trained, batches, step_fn, loss_fn)
        })
    }

    fn train(
        &self,
        env: &mut StepEnv,
        round: &mut [MicroBatch],
        accumulator: &mut Accumulator,
    ) -> Result<RoundOutput<Option<WeightedLoss>>> {
        let (step_fn, divisor) = (env.training_step(), accumulator.scaling.divisor());
        let loss_fn = |loss: &Option<WeightedLoss>| loss.clone().map(|loss| loss.scaled(divisor));
        accumulator.begin_round(|replicas| self.run_steps(env, round, replicas, &step_fn, Some(&loss_fn)))
    }
}

impl Executor for PipelineExecutor {
    /// The last device runs the task's step, so it needs the targets.
    fn batch_devices(&self) -> Vec<usize> {
        vec![self.devices - 1; self.chunks]
    }

    fn partition(
        &mut self,
        module: &dyn AnyModule,
        stages: Option<&AnyStages>,
        options: &Options,
        devices: &[LocalDevice],
    ) -> Result<()> {
        let capacities: Vec<_> = devices.iter().map(|device| device.processor.capacity()).collect();
        self.placement = Placement::new(stages, &module.param_infos(), options, &capacities)?;
        Ok(())
    }

    fn device_of(&self, path: &str) -> usize {
        self.placement.device_of(path)
    }

    fn place(&self, module: Box<dyn AnyModule>, devices: &[LocalDevice]) -> Box<dyn AnyModule> {
        module.place(&|path| devices[self.device_of(path)].training_device.clone())
    }

    fn finish_model(&self, model: Model, _: bool, _: &[LocalDevice]) -> Result<Model> {
        self.placement.require_unshared_buffers(&model.layout().parameters).map(|()| model)
    }

    fn rebalance(&mut self, steps_begun: u64, mesh: &Mesh) -> bool {
        if self.balances_by_time && steps_begun == TIMED_STEP {
            self.stage_times = Some(vec![Duration::ZERO; self.placement.balance().iter().sum()]);
            return false;
        }
        // A rank that had no items has measured nothing.
        let Some(times) = self.stage_times.take().filter(|times| !times.iter().all(Duration::is_zero)) else {
            return false;
        };
        self.placement.balance_by(&times);
        if mesh.is_first() {
            tracing::info!("by the stages' times, pipeline_balance is {:?}", self.placement.balance());
        }
        true
    }

    fn accumulator(
        &self,
        model: &Model,
        phase: &Phase,
        devices: &[LocalDevice],
        _: usize,
        scaling: Scaling,
    ) -> Accumulator {
        let (dtype, device) = (self.precision.compute_dtype(), &devices[0].training_device);
        let replica = model.for_training_in(dtype, device, |index| phase.owns(index));
        Accumulator::new(model, vec![replica], false, self.precision, scaling)
    }

    /// Runs both passes, because a pipeline interleaves them.
    fn forward(
        &mut self,
        env: &mut StepEnv,
        round: &mut [MicroBatch],
        accumulator: &mut Accumulator,
    ) -> Result<Vec<(Option<WeightedLoss>, StepLogs)>> {
        let RoundOutput { outputs, mut gradients, times } = self.train(env, round, accumulator)?;
        self.stage_times.iter_mut().flatten().zip(times).for_each(|(sum, time)| *sum += time);
        let kept =
            || round.iter().zip(&outputs).filter_map(|(chunk, (loss, _))| Some((chunk, loss.as_ref()?)));
        // A skipped chunk has already changed the buffers, which all chunks share, by the time that the last stage
        // skips it. So the round is undone and run again without it.
        if gradients.layout.has_buffers() && (1..round.len()).contains(&kept().count()) {
            accumulator.end_round(|_| false);
            let mut round: Vec<_> = kept().map(|(chunk, _)| chunk.reloaded()).collect();
            gradients = self.train(env, &mut round, accumulator)?.gradients;
        }
        accumulator.end_round(|_| kept().next().is_some());
        accumulator.sums[0].gradients.add_all(gradients);
        accumulator.sums[0].weight += kept().map(|(_, loss)| loss.weight).sum::<f64>();
        Ok(outputs)
    }

    /// `forward` has left nothing to do.
    fn backward(
        &self,
        _: &mut StepEnv,
        _: &[MicroBatch],
        _: &[Option<WeightedLoss>],
        _: &mut Accumulator,
    ) -> Result<()> {
        Ok(())
    }

    fn evaluation_replicas(&self, model: &Model, _: &[LocalDevice]) -> Vec<Model> {
        vec![model.for_evaluation_in(self.precision.compute_dtype())]
    }

    fn evaluate(
        &self,
        env: &mut StepEnv,
        round: &mut [MicroBatch],
        replicas: &mut [Model],
    ) -> Result<Vec<(Rows, StepLogs)>> {
        let task = env.inputs.task;
        let step_fn: StepFn<_> = &|model, batch, step| task.evaluate(model, batch, step);
        Ok(self.run_steps(env, round, replicas, step_fn, None)?.outputs)
    }
}
