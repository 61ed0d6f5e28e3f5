//! One round of chunks through a pipeline, with a thread for each device.
//!
//! The threads only ever wait on channels to their neighbours. One that fails drops its ends, which
//! wakes them, so a failure cannot become a deadlock.

mod station;

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use burn::tensor::Tensor;
use station::{Finished, Models, Station};

use super::round::{Attempt, Calls, Failure, StepFn};
use crate::data::AnyBatch;
use crate::error::guard;
use crate::model::Model;
use crate::options::Recompute;
use crate::pipeline::{Action, Activations, AnyStages, Placement, one_forward_one_backward};
use crate::step::StepLogs;
use crate::{Context, Tensors};

/// From a step's output and its slice's items, what to differentiate, unless the slice is skipped.
pub(super) type Root<'a, T> = &'a (dyn Fn(&T, usize) -> Option<Tensor<1>> + Sync);

/// The gradient of each float tensor at a border. It is empty when none has one.
type BorderGradients = Vec<Option<Tensor<1>>>;

pub(super) struct Flowed<T> {
    pub(super) outputs: Vec<(T, StepLogs)>,
    pub(super) gradients: Tensors,
    /// The time in each stage, if it was measured.
    pub(super) times: Vec<Duration>,
}

/// What all the devices share.
struct Line<'a> {
    calls: &'a Calls<'a>,
    chain: &'a AnyStages,
    placement: &'a Placement,
    recompute: Recompute,
    /// The backward pass goes no further than this stage. There is none in evaluation.
    first_trained: Option<usize>,
    is_timed: bool,
}

/// A device's channels. The first device's inputs are all there from the start.
struct Ends {
    inputs: Receiver<Activations>,
    outputs: Sender<Activations>,
    output_gradients: Receiver<BorderGradients>,
    input_gradients: Sender<BorderGradients>,
}

enum Halt {
    Failed(Failure),
    NeighbourHasGone,
}

pub(super) fn run<T: Send>(
    ctx: &Context,
    calls: &Calls,
    replica: &Model,
    batches: Vec<AnyBatch>,
    step: &impl StepFn<T>,
    root: Option<Root<'_, T>>,
) -> Attempt<Flowed<T>> {
    let (chain, placement) = calls.chain.zip(ctx.placement.as_ref()).expect("a pipeline has stages");
    let parameters = &replica.layout().parameters;
    let is_trained = |index: usize| parameters[index].is_trainable() && ctx.phases[ctx.phase].owns(index);
    let trained = (0..parameters.len()).filter(|&index| root.is_some() && is_trained(index));
    let line = Line {
        calls,
        chain,
        placement,
        recompute: ctx.options.pipeline_recompute.unwrap_or(Recompute::Never),
        first_trained: trained.map(|index| placement.stage_of(parameters[index].path())).min(),
        is_timed: root.is_some() && ctx.stage_times.is_some(),
    };

    let ((source, mut inputs), mut has_drawn) = (channel(), false);
    let last = ctx.lanes.last().expect("a process has a device");
    for (chunk, batch) in batches.iter().enumerate() {
        let (input, drew) = calls.input(last, chunk, batch).map_err(|cause| (chunk, cause))?;
        source.send(input.expect("a pipeline has stages")).expect("the receiver is at hand");
        has_drawn |= drew;
    }
    let (mut input_gradients, _unused) = channel();
    let mut batches = Some(batches);
    let outcomes: Vec<_> = thread::scope(|scope| {
        let start = |(device, lane): (usize, _)| {
            let ((outputs, next_inputs), (next_gradients, output_gradients)) = (channel(), channel());
            let ends = Ends {
                inputs: std::mem::replace(&mut inputs, next_inputs),
                input_gradients: std::mem::replace(&mut input_gradients, next_gradients),
                outputs,
                output_gradients,
            };
            let models = match root {
                Some(_) => Models::for_training(replica, lane, line.recompute, is_trained),
                None => Models::for_evaluation(replica),
            };
            let station = Station::new(&line, lane, placement.stages_on(device), models);
            let later_devices = ctx.lanes.len() - 1 - device;
            let batches = batches.take_if(|_| later_devices == 0);
            scope.spawn(move || {
                lane.run(move || match batches {
                    Some(batches) => finish_chunks(station, &ends, batches, step, root),
                    None => pass_chunks_on(station, &ends, later_devices, root.is_some()),
                })
            })
        };
        let threads: Vec<_> = ctx.lanes.iter().enumerate().map(start).collect();
        let join = |thread: thread::ScopedJoinHandle<_>| {
            guard(|| Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
                .unwrap_or_else(|cause| Err(Halt::Failed((0, cause))))
        };
        threads.into_iter().map(join).collect()
    });
    combine(ctx, outcomes).map(|(flowed, drew)| (flowed, drew || has_drawn))
}

/// The work of each device but the last.
fn pass_chunks_on<T>(
    mut station: Station,
    ends: &Ends,
    later_devices: usize,
    goes_backward: bool,
) -> Result<Finished<T>, Halt> {
    for next in one_forward_one_backward(later_devices, station.chunks()) {
        match next {
            Action::Forward(chunk) => {
                let output = station.forward(chunk, ends.inputs.recv()?)?;
                ends.outputs.send(output)?;
            }
            Action::Backward(chunk) if goes_backward => {
                let gradients = station.backward(chunk, ends.output_gradients.recv()?)?;
                ends.input_gradients.send(gradients)?;
            }
            Action::Backward(_) => {}
        }
    }
    Ok(station.finish(Vec::new()))
}

/// The last device's work. The last stage runs inside the task's step.
fn finish_chunks<T>(
    mut station: Station,
    ends: &Ends,
    batches: Vec<AnyBatch>,
    step: &impl StepFn<T>,
    root: Option<Root<'_, T>>,
) -> Result<Finished<T>, Halt> {
    let mut outputs = Vec::new();
    for (chunk, batch) in batches.into_iter().enumerate() {
        let input = station.forward(chunk, ends.inputs.recv()?)?;
        let (output, gradients) = station.step(chunk, input, batch, step, root)?;
        outputs.push(output);
        if root.is_some() {
            ends.input_gradients.send(station.backward(chunk, gradients)?)?;
        }
    }
    Ok(station.finish(outputs))
}

fn combine<T>(ctx: &Context, outcomes: Vec<Result<Finished<T>, Halt>>) -> Attempt<Flowed<T>> {
    let gradients = Tensors::empty(ctx.model.layout().clone());
    let (mut all, mut has_drawn) = (Flowed { outputs: Vec::new(), gradients, times: Vec::new() }, false);
    for outcome in outcomes {
        match outcome {
            Ok(part) => {
                all.outputs.extend(part.outputs);
                for mut of_stage in part.gradients {
                    of_stage.update(|parameter, gradient| gradient.to_device(ctx.home(parameter.path())));
                    all.gradients.add_all(of_stage);
                }
                all.times.extend(part.times);
                has_drawn |= part.has_drawn;
            }
            Err(Halt::Failed(failure)) => return Err(failure),
            // Another device has the cause.
            Err(Halt::NeighbourHasGone) => {}
        }
    }
    Ok((all, has_drawn))
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<std::sync::mpsc::RecvError> for Halt {
    fn from(_: std::sync::mpsc::RecvError) -> Self {
        Self::NeighbourHasGone
    }
}

impl<T> From<std::sync::mpsc::SendError<T>> for Halt {
    fn from(_: std::sync::mpsc::SendError<T>) -> Self {
        Self::NeighbourHasGone
    }
}
