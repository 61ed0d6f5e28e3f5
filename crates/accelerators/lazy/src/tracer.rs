//! Records the functions of `ops::jit`, keeps their traces, and replays each pass as one message.

use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Context, Result, bail, ensure};
use burn::backend::DispatchTensor;
use burn::tensor::{StreamId, Tensor};
use burn_ir::{OperationIr, TensorIr};
use fulmen_fused::{BackwardPass, Outline, Trace, Traced, Tracer};

use crate::pass::{Item, Pass};
use crate::router::lock;
use crate::sender::{Sender, input, take};
use crate::tape::Tape;
use crate::{HashMap, HashSet};

/// Enough for each layer of a deep model, in training and in evaluation. Shapes that vary without end empty the cache.
const CAPACITY: usize = 512;

/// A check records both passes, so it costs more than a plain call.
const CALLS_BETWEEN_CHECKS: u64 = 64;

pub(crate) struct Traces {
    sender: Arc<Sender>,
    /// Each with the number of its calls.
    kept: Mutex<HashMap<u64, (Arc<Passes>, u64)>>,
}

struct Passes {
    sender: Arc<Sender>,
    /// Its outputs are the function's, and then the activations that the backward pass reads.
    forward: Pass,
    /// Its inputs are those of the forward pass, that pass's outputs, and the gradient of the function's output.
    backward: Pass,
    outline: Outline,
}

impl Tracer for Traces {
    fn trace(&self, key: u64, record: &mut dyn FnMut() -> Traced) -> Result<Arc<dyn Trace>> {
        let known = lock(&self.kept).get_mut(&key).map(|(passes, calls)| {
            *calls += 1;
            (passes.clone(), *calls)
        });
        let Some((passes, calls)) = known else {
            let (passes, mut kept) = (Arc::new(self.record(record)?), lock(&self.kept));
            if kept.len() == CAPACITY {
                kept.clear();
            }
            kept.insert(key, (passes.clone(), 1));
            return Ok(passes);
        };
        if calls.is_power_of_two() || calls.is_multiple_of(CALLS_BETWEEN_CHECKS) {
            let again = self.record(record)?;
            let (forward, backward) = (&passes.forward, &passes.backward);
            if let Some(place) = forward.difference(&again.forward).or(backward.difference(&again.backward)) {
                bail!(
                    "call {calls} differs from the first {place}, so the function depends on more than its \
                     arguments; pass what changes as a tensor"
                );
            }
        }
        Ok(passes)
    }

    fn note_seed(&self, index: usize) {
        self.sender.send(move |_, client| client.with_tape(|tape| tape.trace(Item::Seed(index))));
    }
}

impl Traces {
    pub(crate) fn new(sender: Arc<Sender>) -> Self {
        Self { sender, kept: Mutex::default() }
    }

    fn record(&self, run: &mut dyn FnMut() -> Traced) -> Result<Passes> {
        // The trainer's threads share a stream, and those of a pipeline use each other's devices.
        StreamId::allocate().executes(|| self.record_this_stream(run))
    }

    fn record_this_stream(&self, run: &mut dyn FnMut() -> Traced) -> Result<Passes> {
        /// Ends the recording after an error or a panic too.
        struct End<'a>(&'a Sender);

        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.send(|_, client| drop(client.with_tape(Tape::end_trace)));
            }
        }

        self.sender.send(|_, client| client.with_tape(Tape::begin_trace));
        let _end = End(&self.sender);
        let Traced { inputs, output, output_gradient, gradients, module_after, outline } = run();
        // These outlive the message, so that no other thread's drop of a clone can overtake it.
        let tensors = [inputs, vec![output], Vec::from_iter(output_gradient), gradients, module_after];
        let lists = tensors.each_ref().map(|list| Vec::from_iter(list.iter().cloned().map(input)));
        let (reply, replies) = mpsc::channel();
        self.sender.send(move |handles, client| {
            // The recorder has other ids than burn's client.
            let lists =
                lists.map(|list| Vec::from_iter(take(handles, &list).iter().map(|it| it.clone().into_ir())));
            let _ = reply.send((lists, client.with_tape(Tape::end_trace)));
        });
        self.sender.wait();
        let ([inputs, output, gradient, gradients, module_after], items) =
            replies.try_recv().context("burn's server has stopped")?;
        ensure!(
            inputs.iter().zip(module_after).all(|(before, after)| before.id == after.id),
            "it changes the module, as batch norm does in training; call that part outside `jit`"
        );
        let (forward, backward) = split(items, [inputs, output, gradient, gradients])?;
        Ok(Passes { sender: self.sender.clone(), forward, backward, outline })
    }
}

/// Cuts the recording where the output's gradient was made, and leaves out the placeholders.
fn split(
    mut items: Vec<Item>,
    [inputs, mut outputs, gradient, gradients]: [Vec<TensorIr>; 4],
) -> Result<(Pass, Pass)> {
    let ids = |tensors: &[TensorIr]| Vec::from_iter(tensors.iter().map(|tensor| tensor.id));
    let (inputs, gradient) = (ids(&inputs), ids(&gradient));
    let placeholders = HashSet::from_iter(inputs.iter().copied());
    items.retain(|item| !item.outputs().iter().any(|id| placeholders.contains(id)));
    let cut = items.iter().position(|item| item.outputs().iter().any(|id| gradient.contains(id)));
    let backward = cut.map_or_else(Vec::new, |cut| items.drain(cut..).skip(1).collect());

    let mut activations = HashSet::from_iter(items.iter().flat_map(Item::outputs));
    let operations =
        backward.iter().filter_map(|item| if let Item::Operation(it) = item { Some(it) } else { None });
    let reads = operations.flat_map(OperationIr::inputs).chain(&gradients);
    outputs.extend(reads.filter(|tensor| activations.remove(&tensor.id)).cloned());
    let kept = [inputs.clone(), ids(&outputs), gradient].concat();
    Ok((Pass::new(&inputs, items, outputs)?, Pass::new(&kept, backward, gradients)?))
}

impl Trace for Passes {
    fn outline(&self) -> &Outline {
        &self.outline
    }

    fn replay(self: Arc<Self>, inputs: Vec<DispatchTensor>, seeds: Vec<u64>) -> (Tensor<1>, BackwardPass) {
        // What the backward pass needs stays with the server, until that pass has run or is dropped.
        let kept = Arc::new(Mutex::new((Vec::new(), seeds)));
        let (inputs, output) =
            (Vec::from_iter(inputs.into_iter().map(input)), self.output(&self.forward.outputs[0]));
        let (result, passes, keep) = (self.sender.handle(&output), self.clone(), kept.clone());
        self.sender.send(move |handles, client| {
            let ((kept, seeds), inputs) = (&mut *lock(&keep), take(handles, &inputs));
            let outputs = passes.forward.replay(client, &inputs, seeds);
            handles.register_handle(output.id, outputs[0].clone());
            *kept = [inputs, outputs].concat();
        });

        let dtype = result.dtype();
        let backward = move |gradient: Tensor<1>| {
            let gradient = input(gradient.cast(dtype).into_dispatch());
            let outputs = Vec::from_iter(self.backward.outputs.iter().map(|like| self.output(like)));
            let (results, sender) =
                (outputs.iter().map(|it| self.sender.handle(it)).collect(), self.sender.clone());
            sender.send(move |handles, client| {
                let (mut inputs, seeds) = std::mem::take(&mut *lock(&kept));
                inputs.extend(take(handles, &[gradient]));
                // A backward pass does not hold the generator, so another thread may be drawing.
                let generator = client.with_tape(|tape| tape.generator);
                let gradients = self.backward.replay(client, &inputs, &seeds);
                client.with_tape(|tape| tape.generator = generator);
                outputs
                    .iter()
                    .zip(gradients)
                    .for_each(|(output, tensor)| handles.register_handle(output.id, tensor));
            });
            results
        };
        (result, Box::new(backward))
    }
}

impl Passes {
    fn output(&self, like: &TensorIr) -> TensorIr {
        self.sender.output(like.shape.clone(), like.dtype)
    }
}
