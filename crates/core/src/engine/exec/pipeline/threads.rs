//! One round of chunks through a pipeline, with a thread for each device.
//!
//! The threads only ever wait on channels to their neighbours. A thread that fails drops its channels, which
//! wakes them, so a failure cannot become a deadlock.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use super::worker::{BorderGradients, LossFn, Models, Pipeline, StageWorker, WorkerOutput};
use crate::Tensors;
use crate::data::AnyBatch;
use crate::engine::device::LocalDevice;
use crate::engine::exec::caller::{Failure, StepFn};
use crate::engine::exec::env::Attempt;
use crate::error::guard;
use crate::model::Model;
use crate::pipeline::{Action, Activations, Placement, one_forward_one_backward};
use crate::step::StepLogs;

pub(super) struct RoundOutput<T> {
    pub(super) outputs: Vec<(T, StepLogs)>,
    pub(super) gradients: Tensors,
    /// The time in each stage, if it was measured.
    pub(super) times: Vec<Duration>,
}

/// A device's channels. The first device's inputs are all there from the start.
struct Channels {
    inputs: Receiver<Activations>,
    outputs: Sender<Activations>,
    output_gradients: Receiver<BorderGradients>,
    input_gradients: Sender<BorderGradients>,
}

/// Why a thread ended early.
enum Stop {
    Failed(Failure),
    NeighbourFailed,
}

/// With a `loss_fn`, it also runs the backward passes, for the parameters that are `is_trained`.
pub(super) fn run<T: Send>(
    pipeline: &Pipeline,
    devices: &[LocalDevice],
    replica: &Model,
    is_trained: &dyn Fn(usize) -> bool,
    batches: Vec<AnyBatch>,
    step_fn: StepFn<T>,
    loss_fn: Option<LossFn<T>>,
) -> Attempt<RoundOutput<T>> {
    let Pipeline { caller, placement, .. } = pipeline;
    let ((source, mut inputs), mut has_drawn) = (channel(), false);
    let last = devices.last().expect("a process has a device");
    for (chunk, batch) in batches.iter().enumerate() {
        let (input, drew) = caller.stage_input(last, chunk, batch).map_err(|cause| (chunk, cause))?;
        source.send(input.expect("a pipeline has stages")).expect("the receiver is still here");
        has_drawn |= drew;
    }
    let (mut input_gradients, _unused) = channel();
    let mut batches = Some(batches);
    let outcomes: Vec<_> = thread::scope(|scope| {
        let start = |(index, device): (usize, _)| {
            let ((outputs, next_inputs), (next_gradients, output_gradients)) = (channel(), channel());
            let channels = Channels {
                inputs: std::mem::replace(&mut inputs, next_inputs),
                input_gradients: std::mem::replace(&mut input_gradients, next_gradients),
                outputs,
                output_gradients,
            };
            let models = match loss_fn {
                Some(_) => Models::for_training(replica, device, pipeline.recompute, is_trained),
                None => Models::for_evaluation(replica),
            };
            let worker = StageWorker::new(pipeline, device, placement.stages_on(index), models);
            let later_devices = devices.len() - 1 - index;
            let batches = batches.take_if(|_| later_devices == 0);
            scope.spawn(move || {
                device.run(move || match batches {
                    Some(batches) => run_last_stages(worker, &channels, batches, step_fn, loss_fn),
                    None => run_early_stages(worker, &channels, later_devices, loss_fn.is_some()),
                })
            })
        };
        let threads: Vec<_> = devices.iter().enumerate().map(start).collect();
        let join = |thread: thread::ScopedJoinHandle<_>| {
            guard(|| Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
                .unwrap_or_else(|cause| Err(Stop::Failed((0, cause))))
        };
        threads.into_iter().map(join).collect()
    });
    combine(outcomes, replica, placement, devices).map(|(output, drew)| (output, drew || has_drawn))
}

/// The work of each device but the last.
fn run_early_stages<T>(
    mut worker: StageWorker,
    channels: &Channels,
    later_devices: usize,
    goes_backward: bool,
) -> Result<WorkerOutput<T>, Stop> {
    for next in one_forward_one_backward(later_devices, worker.chunks()) {
        match next {
            Action::Forward(chunk) => {
                let output = worker.forward(chunk, channels.inputs.recv()?)?;
                channels.outputs.send(output)?;
            }
            Action::Backward(chunk) if goes_backward => {
                let gradients = worker.backward(chunk, channels.output_gradients.recv()?)?;
                channels.input_gradients.send(gradients)?;
            }
            Action::Backward(_) => {}
        }
    }
    Ok(worker.finish(Vec::new()))
}

/// The last device's work. The last stage runs inside the task's step.
fn run_last_stages<T>(
    mut worker: StageWorker,
    channels: &Channels,
    batches: Vec<AnyBatch>,
    step_fn: StepFn<T>,
    loss_fn: Option<LossFn<T>>,
) -> Result<WorkerOutput<T>, Stop> {
    let mut outputs = Vec::new();
    for (chunk, batch) in batches.into_iter().enumerate() {
        let input = worker.forward(chunk, channels.inputs.recv()?)?;
        let (output, gradients) = worker.step(chunk, input, batch, step_fn, loss_fn)?;
        outputs.push(output);
        if loss_fn.is_some() {
            channels.input_gradients.send(worker.backward(chunk, gradients)?)?;
        }
    }
    Ok(worker.finish(outputs))
}

/// Adds up the stages' gradients on the devices where their parameters live.
fn combine<T>(
    outcomes: Vec<Result<WorkerOutput<T>, Stop>>,
    replica: &Model,
    placement: &Placement,
    devices: &[LocalDevice],
) -> Attempt<RoundOutput<T>> {
    let gradients = Tensors::empty(replica.layout().clone());
    let (mut all, mut has_drawn) = (RoundOutput { outputs: Vec::new(), gradients, times: Vec::new() }, false);
    for outcome in outcomes {
        match outcome {
            Ok(part) => {
                all.outputs.extend(part.outputs);
                for mut of_stage in part.gradients {
                    of_stage.update(|parameter, gradient| {
                        fulmen_fused::copy_to(
                            gradient,
                            &devices[placement.device_of(parameter.path())].device,
                        )
                    });
                    all.gradients.add_all(of_stage);
                }
                all.times.extend(part.times);
                has_drawn |= part.has_drawn;
            }
            Err(Stop::Failed(failure)) => return Err(failure),
            // Another device has the cause.
            Err(Stop::NeighbourFailed) => {}
        }
    }
    Ok((all, has_drawn))
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<std::sync::mpsc::RecvError> for Stop {
    fn from(_: std::sync::mpsc::RecvError) -> Self {
        Self::NeighbourFailed
    }
}

impl<T> From<std::sync::mpsc::SendError<T>> for Stop {
    fn from(_: std::sync::mpsc::SendError<T>) -> Self {
        Self::NeighbourFailed
    }
}
