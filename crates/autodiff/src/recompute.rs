//! Runs a block again in the backward pass, in place of keeping its activations.

use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::vec;

use burn::module::{Flag, Module, ModuleMapper, Param};
use burn::tensor::{Device, Distribution, GradientCheckpointingStrategy, Tensor};

use crate::activations::{Activations, list};
use crate::backends::graph_of;
use crate::erased::{Erased, erase, is_tracked, later_zeros, leaf, typed};
use crate::gather::Exchange;
use crate::node::{Node, anchor, link, scalar_beside};
use crate::scope::{self, Delivery, Host, Replay, Scope};

/// `forward(block, input)`, keeping only `input` for the backward pass, which runs the block again.
///
/// Both runs draw the same dropout masks, and only the first updates batch-norm statistics. For that, the call
/// gives the random generator a new seed, which follows from the old one.
///
/// # Panics
/// If `forward` captures a tensor or a parameter that needs a gradient. Pass it in `input` or in `block`.
#[doc(alias("checkpoint", "checkpoint_wrapper", "remat"))]
#[track_caller]
pub fn recompute<M: Module + 'static, I: Activations, O: Activations>(
    block: &M,
    input: I,
    forward: impl Fn(&M, I) -> O + Send + 'static,
) -> O {
    let (host, is_nested) = scope::with(|it| (it.host.clone(), it.recording.is_some()));
    let mut detach = Detach::default();
    let untracked_block = scope::mapping(|| block.clone().map(&mut detach));
    let untracked_input = input.clone().map_tensors(&mut |tensor| detach.tensor(tensor));
    let Detach { tracked, states, flags, device } = detach;
    let Some(first) = tracked.first().filter(|first| !is_nested && graph_of(first).is_some()).cloned() else {
        // An outer block's second run may take the other branch, and must draw the same.
        let is_in_block = is_nested || scope::with(|it| it.replaying.is_some());
        match (host, device.filter(|_| is_in_block)) {
            (Some(host), _) => drop(host.reseed()),
            (None, device) => drop(device.map(reseed_alone)),
        }
        return forward(block, input);
    };

    // The copy has statistics of its own, and nothing of the outer graph, which burn could then never free.
    let (copy, kept) = (block.valid(), input.map_tensors(&mut Tensor::without_autodiff));
    let replay = host.as_ref().map_or_else(|| reseed_alone(first.device()), |host| host.reseed());
    let (output, exchanges) = recording(|| forward(&untracked_block, untracked_input));
    let outputs = list(&output);
    assert!(
        !outputs.iter().any(is_tracked),
        "recompute: the block captures a tensor or a parameter that needs a gradient; pass it as an input"
    );

    let (has_gathered, gradients) = (!exchanges.is_empty(), Gradients::new(outputs.len(), tracked.len()));
    let (chain, deliveries) = link_inputs(tracked, has_gathered, &gradients);
    let attach = Attach { states: states.into_iter(), flags: flags.into_iter(), leaves: Vec::new() };
    let second_run = SecondRun { host, replay, exchanges, attach, deliveries, gradients: gradients.clone() };
    let node = Node::new(chain.unwrap_or_else(|| anchor(&first)), move |_| {
        second_run.run(|attach| {
            let copy = scope::mapping(|| copy.map(attach));
            list(&forward(&copy, kept.map_tensors(&mut |tensor| attach.tensor(tensor))))
        });
        None
    });
    let node = node.record(scalar_beside(&first));
    if has_gathered {
        let latest = link(None, node.clone(), || None);
        scope::with(|it| it.tape.gathers = Some(latest));
    }

    let mut indices = 0..;
    output.map_tensors(&mut |tensor| {
        let (index, gradients) = (indices.next().expect("it is endless"), gradients.clone());
        let keep = Node::new(node.clone(), move |gradient| {
            gradients.lock().of_outputs[index] = Some(gradient());
            None
        });
        keep.record(tensor.without_autodiff())
    })
}

/// [`recompute`] under the trainer's option `activation_checkpointing`, and otherwise `forward(block, input)`.
/// The option changes no dropout mask.
#[track_caller]
pub fn recomputable<M: Module + 'static, I: Activations, O: Activations>(
    block: &M,
    input: I,
    forward: impl Fn(&M, I) -> O + Send + 'static,
) -> O {
    match scope::host() {
        Some(host) if host.recomputes_blocks() => return recompute(block, input, forward),
        Some(host) => drop(host.reseed()),
        None => {}
    }
    forward(block, input)
}

fn recording<T>(first_run: impl FnOnce() -> T) -> (T, Vec<Exchange>) {
    struct Stop;

    impl Drop for Stop {
        fn drop(&mut self) {
            scope::with(|it| it.recording = None);
        }
    }

    scope::with(|it| it.recording = Some(Vec::new()));
    let _stop = Stop;
    (first_run(), scope::with(|it| it.recording.take().unwrap_or_default()))
}

/// Outside a trainer the seeds come from the generator itself, whose state burn does not show.
fn reseed_alone(device: Device) -> Replay {
    let draw = |device: &Device| {
        let mut hash = DefaultHasher::new();
        hash.write(Tensor::<1>::random([4], Distribution::Default, device).into_data().as_bytes());
        hash.finish()
    };
    let (seed, device) = (draw(&device), device.without_autodiff());
    device.seed(seed);
    Box::new(move |work| {
        let next = draw(&device);
        device.seed(seed);
        work();
        device.seed(next);
    })
}

/// Gives each tracked tensor a way to get its gradient: straight to the host, or else through a chain of links.
fn link_inputs(
    tracked: Vec<Erased>,
    has_gathered: bool,
    gradients: &Gradients,
) -> (Option<Erased>, Vec<Option<Delivery>>) {
    let (mut chain, deliveries): (_, Vec<_>) = scope::with(|it| {
        it.tick += 1;
        (
            it.tape.gathers.take_if(|_| has_gathered),
            tracked.iter().map(|leaf| it.delivery_for(leaf)).collect(),
        )
    });
    // The activations come last, and must go first, so that all links are deeper than they are.
    for (index, tensor) in tracked.into_iter().enumerate().rev() {
        // burn's steps need a gradient. A leaf has no step, and a parameter without a gradient is not updated.
        let (zeros, gradients) =
            ((!tensor.is_require_grad()).then(|| later_zeros(&tensor)), gradients.clone());
        let gradient =
            move || gradients.lock().of_inputs[index].take().or_else(|| zeros.map(|zeros| zeros()));
        chain = Some(link(chain, tensor, gradient));
    }
    (chain, deliveries)
}

/// Where the nodes of one block pass gradients to each other.
#[derive(Clone)]
struct Gradients(Arc<Mutex<Slots>>);

struct Slots {
    of_outputs: Vec<Option<Erased>>,
    of_inputs: Vec<Option<Erased>>,
}

impl Gradients {
    fn new(outputs: usize, inputs: usize) -> Self {
        Self(Arc::new(Mutex::new(Slots { of_outputs: vec![None; outputs], of_inputs: vec![None; inputs] })))
    }

    fn lock(&self) -> MutexGuard<'_, Slots> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct SecondRun {
    host: Option<Arc<dyn Host>>,
    replay: Replay,
    exchanges: Vec<Exchange>,
    attach: Attach,
    deliveries: Vec<Option<Delivery>>,
    gradients: Gradients,
}

impl SecondRun {
    /// Runs the block in a graph of its own, since the outer one is locked, and differentiates that.
    fn run(self, forward: impl FnOnce(&mut Attach) -> Vec<Erased>) {
        let Self { host, replay, exchanges, mut attach, deliveries, gradients } = self;
        let (mut forward, mut outputs, mut scope) = (Some(forward), Vec::new(), Scope::default());
        (scope.host, scope.replaying) = (host, Some(exchanges.into_iter()));
        let ((), tape) =
            scope.run(|| replay(&mut || outputs = forward.take().expect("it runs once")(&mut attach)));

        let mut root = tape.gathers;
        for (output, gradient) in outputs.into_iter().zip(std::mem::take(&mut gradients.lock().of_outputs)) {
            if gradient.is_some() && is_tracked(&output) {
                root = Some(link(root, output, || gradient));
            }
        }
        let mut found = root.map(|root| root.backward());
        for (index, (leaf, delivery)) in attach.leaves.into_iter().zip(deliveries).enumerate() {
            let gradient = found.as_mut().and_then(|found| leaf.grad_remove(found));
            match delivery {
                Some(deliver) if !scope::is_in_step() => deliver(gradient),
                unused => {
                    unused.into_iter().for_each(|deliver| deliver(None));
                    gradients.lock().of_inputs[index] = gradient;
                }
            }
        }
    }
}

/// A tensor's strategy if it has autodiff, and whether it is tracked.
type AutodiffState = (Option<GradientCheckpointingStrategy>, bool);

/// Untracks tensors. They keep their autodiff, by which layers know that they are training.
#[derive(Default)]
struct Detach {
    tracked: Vec<Erased>,
    states: Vec<AutodiffState>,
    flags: Vec<bool>,
    device: Option<Device>,
}

impl Detach {
    fn tensor(&mut self, tensor: Erased) -> Erased {
        self.device.get_or_insert_with(|| tensor.device());
        let (strategy, is_tracked) =
            *self.states.push_mut((tensor.gradient_checkpointing_strategy(), is_tracked(&tensor)));
        if is_tracked { leaf(self.tracked.push_mut(tensor).clone(), strategy, false) } else { tensor }
    }
}

impl ModuleMapper for Detach {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| typed(self.tensor(erase(tensor))))
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.flags.push(flag.is_enabled());
        flag
    }
}

/// Gives a copy in evaluation mode the states that [`Detach`] found, with new leaves.
struct Attach {
    states: vec::IntoIter<AutodiffState>,
    flags: vec::IntoIter<bool>,
    leaves: Vec<Erased>,
}

impl Attach {
    fn tensor(&mut self, tensor: Erased) -> Erased {
        let (strategy, is_tracked) = self.states.next().expect("the copy has the same tensors");
        let tensor = leaf(tensor, strategy, is_tracked);
        self.leaves.extend(is_tracked.then(|| tensor.clone()));
        tensor
    }
}

impl ModuleMapper for Attach {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| typed(self.tensor(erase(tensor))))
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        flag.with_value(self.flags.next().expect("the copy has the same flags"))
    }
}
