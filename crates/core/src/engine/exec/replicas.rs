//! Data parallelism within a process: each device has a replica of the model, and runs one micro-batch of a round.

use std::sync::atomic::Ordering;

use fulmen_autodiff::internal::Tape;
use smallvec::SmallVec;

use super::caller::StepFn;
use super::{Executor, StepEnv};
use crate::comm::Meeting;
use crate::data::MicroBatch;
use crate::engine::accumulator::{Accumulator, Scaling, WeightedLoss};
use crate::engine::device::LocalDevice;
use crate::error::{Result, guard, refuse};
use crate::model::Model;
use crate::optim::Phase;
use crate::options::{Options, Precision};
use crate::predictions::Rows;
use crate::step::StepLogs;
use crate::{Activity, Topology, Work};

/// The strategy's [`run_replicas`](crate::Strategy::run_replicas).
pub(crate) type RunReplicas = Box<dyn Fn(&mut [Work<'_>]) + Send>;

/// With one device, these lists need no allocation.
type PerDevice<T> = SmallVec<[T; 1]>;

pub(in crate::engine) struct ReplicaExecutor {
    run_replicas: RunReplicas,
    devices: usize,
    precision: Precision,
    /// Whether the first replica can be the model itself, with the same autodiff leaves and buffers.
    shares_model: bool,
    is_only_device: bool,
    synchronizes_batch_norm: bool,
}

impl ReplicaExecutor {
    pub(in crate::engine) fn new(
        topology: &Topology,
        options: &Options,
        is_sharded: bool,
        run_replicas: RunReplicas,
    ) -> Self {
        let is_only_device = topology.world_size() * topology.devices_per_process == 1;
        let synchronizes_batch_norm = options.sync_batchnorm && !is_only_device;
        let needs_copy = options.activation_checkpointing || is_sharded || synchronizes_batch_norm;
        Self {
            run_replicas,
            devices: topology.devices_per_process,
            precision: options.precision,
            shares_model: options.precision == Precision::True32 && !needs_copy,
            is_only_device,
            synchronizes_batch_norm,
        }
    }

    /// Calls `step_fn` for micro-batch `i` on device `i`.
    fn run_steps<T: Send>(
        &self,
        env: &mut StepEnv,
        round: &mut [MicroBatch],
        replicas: &mut [Model],
        step_fn: StepFn<T>,
    ) -> Result<Vec<((T, StepLogs), Tape)>> {
        let (devices, meeting) = (env.devices, meeting_of(env));
        let outputs = env.run_round(round, replicas, |caller, replicas, batches| {
            caller.host.overlap.iter().for_each(|overlap| overlap.begin_forward());
            meeting.begin_pass(batches.len());
            let inputs = batches.into_iter().zip(replicas).enumerate();
            let outcomes = self.on_each_device(devices, inputs, |device, (index, (batch, replica))| {
                let _attendance = meeting.attend(index);
                let call = || {
                    let (input, has_drawn) = caller.stage_input(device, index, &batch)?;
                    let first_stage = input.map(|input| (0, input.on(device.for_stage(caller.info.stage))));
                    let result = caller.call(device, index, replica, batch, first_stage, step_fn)?;
                    let updates = replica.norm_calls().map(|(_, calls)| calls.updates() as usize);
                    if caller.host.synchronizes_batch_norm && updates.sum::<usize>() > result.tape.synchronized_norms {
                        refuse!(
                            "sync_batchnorm is set, and burn's `BatchNorm::forward` sees only its own device; \
                             call the layer with `tuned`"
                        );
                    }
                    Ok((((result.output, result.logs), result.tape), has_drawn || result.has_drawn))
                };
                call().map_err(|cause| (index, cause))
            });
            let outcomes = outcomes.into_iter().collect::<Result<PerDevice<_>, _>>()?;
            let has_drawn = outcomes.iter().any(|(_, has_drawn)| *has_drawn);
            Ok((outcomes.into_iter().map(|(output, _)| output).collect(), has_drawn))
        });
        meeting.end_pass();
        outputs
    }

    /// Runs `work` on input `i` on device `i`. The strategy decides whether they run at the same time.
    fn on_each_device<I: Send, O: Send>(
        &self,
        devices: &[LocalDevice],
        inputs: impl Iterator<Item = I>,
        work: impl Fn(&LocalDevice, I) -> O + Sync,
    ) -> PerDevice<O> {
        let mut slots: PerDevice<_> = inputs.map(|input| (Some(input), None)).collect();
        let work = &work;
        let jobs = slots.iter_mut().zip(devices).map(|((input, output), device)| {
            move || *output = input.take().map(|input| device.run(|| work(device, input)))
        });
        let mut jobs: PerDevice<_> = jobs.collect();
        (self.run_replicas)(&mut jobs.iter_mut().map(|job| job as Work).collect::<PerDevice<_>>());
        drop(jobs);
        slots.into_iter().map(|(_, output)| output.expect("a strategy runs every replica once")).collect()
    }
}

fn meeting_of<'a>(env: &StepEnv<'a>) -> &'a Meeting {
    env.meeting.expect("only a pipeline has none")
}

impl Executor for ReplicaExecutor {
    fn batch_devices(&self) -> Vec<usize> {
        (0..self.devices).collect()
    }

    fn finish_model(&self, model: Model, is_given: bool, devices: &[LocalDevice]) -> Result<Model> {
        Ok(if is_given { model.on(&devices[0].training_device) } else { model })
    }

    fn prepare_step(&self, model: &mut Model, devices: &[LocalDevice]) {
        let further = devices[1..].iter().enumerate().filter(|(_, it)| it.device != devices[0].device);
        further.for_each(|(nth, it)| model.refresh_replica(nth, &it.device, self.precision.compute_dtype()));
    }

    fn accumulator(
        &self,
        model: &Model,
        phase: &Phase,
        devices: &[LocalDevice],
        micro_batches: usize,
        scaling: Scaling,
    ) -> Accumulator {
        let (owns, dtype) = (|index| phase.owns(index), self.precision.compute_dtype());
        // A backward pass locks its graph, so each further device needs autodiff leaves of its own.
        let replica = |(index, device): (usize, &LocalDevice)| match index {
            0 if self.shares_model => model.restricted_to(owns),
            0 => model.for_training_in(dtype, &device.training_device, owns),
            _ => {
                model.replica_on(index - 1, &device.device, dtype).with_leaves(&device.training_device, owns)
            }
        };
        let replicas = devices.iter().take(micro_batches.max(1)).enumerate().map(replica).collect();
        let accumulator =
            Accumulator::new(model, replicas, self.synchronizes_batch_norm, self.precision, scaling);
        if self.shares_model && self.is_only_device {
            accumulator.without_averaging_buffers()
        } else {
            accumulator
        }
    }

    fn forward(
        &mut self,
        env: &mut StepEnv,
        round: &mut [MicroBatch],
        accumulator: &mut Accumulator,
    ) -> Result<Vec<(Option<WeightedLoss>, StepLogs)>> {
        let step_fn = env.training_step();
        env.overlap = accumulator.overlap();
        let outcome = accumulator.begin_round(|replicas| self.run_steps(env, round, replicas, &step_fn));
        if env.has_conflict.load(Ordering::Relaxed) && accumulator.give_up_overlap() {
            drop(outcome);
            return self.forward(env, round, accumulator);
        }
        let (outputs, tapes) = outcome?.into_iter().unzip();
        accumulator.tapes = tapes;
        Ok(outputs)
    }

    fn backward(
        &self,
        env: &mut StepEnv,
        round: &[MicroBatch],
        losses: &[Option<WeightedLoss>],
        accumulator: &mut Accumulator,
    ) -> Result<()> {
        let (overlap, meeting) = (accumulator.overlap(), meeting_of(env));
        let Accumulator { replicas, sums, scaling, tapes, .. } = accumulator;
        if let (true, Some(only)) = (scaling.is_one_micro_batch, &losses[0]) {
            scaling.expected_weight = only.weight;
        }
        let (is_whole_batch, divisor) = (scaling.is_one_micro_batch, scaling.divisor());
        overlap
            .iter()
            .for_each(|overlap| overlap.begin_backward(sums.iter_mut().map(|sum| &mut sum.gradients)));
        meeting.begin_pass(losses.len());
        let inputs = losses.iter().cloned().zip(tapes.drain(..)).zip(replicas).zip(&mut *sums).enumerate();
        let outcomes =
            self.on_each_device(env.devices, inputs, |_, (index, (((loss, tape), replica), sum))| {
                let _attendance = meeting.attend(index);
                sum.weight += loss.as_ref().map_or(0.0, |loss| loss.weight);
                guard(|| {
                    let Some(mut found) = tape.backward(loss.map(|loss| loss.scaled(divisor))) else {
                        return Ok(());
                    };
                    replica.take_gradients(&mut found, &mut sum.gradients);
                    // A gradient that will be summed needs f32, and this thread has the device's own cores for that.
                    if !is_whole_batch {
                        sum.gradients.finish_deferred();
                    }
                    Ok(())
                })
            });
        meeting.end_pass();
        for (outcome, micro_batch) in outcomes.into_iter().zip(round) {
            outcome.map_err(|cause| env.step_error(micro_batch, cause.context("in the backward pass")))?;
        }
        for (sum, kept) in sums.iter_mut().zip(overlap.iter().flat_map(|overlap| overlap.end_backward())) {
            sum.gradients.add_all(kept);
        }
        accumulator.end_round(|replica| losses.get(replica).is_some_and(Option::is_some));
        env.timeline.lap(Activity::Backward);
        Ok(())
    }

    fn evaluation_replicas(&self, model: &Model, devices: &[LocalDevice]) -> Vec<Model> {
        let dtype = self.precision.compute_dtype();
        devices.iter().map(|device| model.for_evaluation_in(dtype).on(&device.device).gathering()).collect()
    }

    fn evaluate(
        &self,
        env: &mut StepEnv,
        round: &mut [MicroBatch],
        replicas: &mut [Model],
    ) -> Result<Vec<(Rows, StepLogs)>> {
        let task = env.inputs.task;
        let outputs =
            self.run_steps(env, round, replicas, &|model, batch, step| task.evaluate(model, batch, step))?;
        Ok(outputs.into_iter().map(|(output, _)| output).collect())
    }
}
