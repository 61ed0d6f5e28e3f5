//! One node of the graph, described apart from any backend.

use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{GradientCheckpointingStrategy, Gradients, Tensor};

use crate::backends::graph_of;
use crate::erased::{Erased, erase, leaf, typed};
use crate::intercept::Source;

/// Turns the node's gradient, which it need not ask for, into that of its input. None of them has autodiff.
pub(crate) type BackwardFn = Box<dyn FnOnce(&mut dyn FnMut() -> Erased) -> Option<Erased> + Send>;

pub(crate) struct Node {
    pub(crate) input: Erased,
    /// A [`link`] whose step must follow this one's.
    pub(crate) earlier: Option<Erased>,
    /// The least depth, on the clock.
    pub(crate) tick: usize,
    /// Where consumers get the output again, so that they need not keep it.
    pub(crate) source: Option<Arc<dyn Source>>,
    pub(crate) backward: BackwardFn,
}

impl Node {
    pub(crate) fn new(
        input: Erased,
        backward: impl FnOnce(&mut dyn FnMut() -> Erased) -> Option<Erased> + Send + 'static,
    ) -> Self {
        Self { input, earlier: None, tick: 0, source: None, backward: Box::new(backward) }
    }

    /// Adds it to the graph. `output` has no autodiff, and the result has the input's.
    pub(crate) fn record(self, output: Erased) -> Erased {
        graph_of(&self.input).expect("callers check the backend").record(self, output)
    }
}

/// A node with no value of its own, which gives `tensor` a `gradient`. Links make a chain, so that one backward
/// step can serve any number of tensors.
pub(crate) fn link(
    earlier: Option<Erased>,
    tensor: Erased,
    gradient: impl FnOnce() -> Option<Erased> + Send + 'static,
) -> Erased {
    let output = earlier.clone().map_or_else(|| scalar_beside(&tensor), Tensor::without_autodiff);
    Node { earlier, ..Node::new(tensor, |_| gradient()) }.record(output)
}

/// A tracked leaf that nothing reads, for a node that must be tracked and has no tracked input.
pub(crate) fn anchor(like: &Erased) -> Erased {
    leaf(like.clone(), like.gradient_checkpointing_strategy(), true)
}

pub(crate) fn scalar_beside(tensor: &Erased) -> Erased {
    Tensor::zeros([1], &tensor.device().without_autodiff())
}

/// Records `output` as a function of `x`, which is tracked. `output` and the tensors of `backward` have no autodiff.
pub fn record_unary<const D: usize, const E: usize>(
    x: Tensor<D>,
    output: Tensor<E>,
    backward: impl FnOnce(Tensor<E>) -> Tensor<D> + Send + 'static,
) -> Tensor<E> {
    typed(Node::new(erase(x), |gradient| Some(erase(backward(typed(gradient()))))).record(erase(output)))
}

/// A longer list of inputs takes a chain of nodes.
pub(crate) const MOST_INPUTS: usize = 64;

pub(crate) type OperationBackwardFn = Box<dyn FnOnce(Erased) -> Vec<Option<Erased>> + Send>;

/// A node with several inputs, whose backward step keeps all that it needs.
pub(crate) struct Operation {
    pub(crate) inputs: Vec<Option<Erased>>,
    pub(crate) strategy: GradientCheckpointingStrategy,
    pub(crate) backward: OperationBackwardFn,
}

/// Records `output` as a function of a few `inputs`, of which those that are present want a gradient and one at
/// least is. `backward` gives those gradients in the same places. Only the inputs and the result have autodiff.
pub fn record_operation(
    inputs: Vec<Option<Erased>>,
    output: Erased,
    backward: impl FnOnce(Erased) -> Vec<Option<Erased>> + Send + 'static,
) -> Erased {
    assert!(inputs.len() <= MOST_INPUTS, "a node has at most {MOST_INPUTS} inputs");
    let strategy = inputs.iter().flatten().find_map(Tensor::gradient_checkpointing_strategy);
    let strategy = strategy.expect("an input wants a gradient");
    let operation = Operation { inputs, strategy, backward: Box::new(backward) };
    graph_of(&output).expect("callers check the backend").record_operation(operation, output)
}

/// [`record_operation`] for any number of `inputs`, which all get a gradient.
pub fn record_function(
    inputs: Vec<Erased>,
    output: Erased,
    backward: impl FnOnce(Erased) -> Vec<Erased> + Send + 'static,
) -> Erased {
    // A chain of nodes, each of which passes the output's gradient on, and takes its own inputs' from the list's end.
    let (found, mut chain) = (Arc::new(Mutex::new(Vec::new())), None);
    let mut inputs = inputs.into_iter().peekable();
    let mut backward = Some(backward);
    while inputs.peek().is_some() {
        let parents = Vec::from_iter(inputs.by_ref().take(MOST_INPUTS - 1).map(Some).chain([chain.take()]));
        let (count, found, backward) =
            (parents.len() - 1, found.clone(), backward.take_if(|_| inputs.peek().is_none()));
        chain = Some(record_operation(parents, output.clone(), move |gradient| {
            let mut found = found.lock().unwrap_or_else(PoisonError::into_inner);
            found.extend(backward.into_iter().flat_map(|backward| backward(gradient.clone())));
            let first = found.len() - count;
            found.drain(first..).chain([gradient]).map(Some).collect()
        }));
    }
    chain.expect("an input wants a gradient")
}

/// The backward pass from a tracked `output`, whose `gradient` has no autodiff.
pub fn backward_from(output: Erased, gradient: Erased) -> Gradients {
    link(None, output, || Some(gradient)).backward()
}
