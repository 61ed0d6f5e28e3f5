//! Records a [`Node`] on whichever backend its input is on. burn's API for that takes a concrete one.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::retro_forward::RetroForward;
use burn::backend::autodiff::checkpoint::state::BackwardStates;
use burn::backend::autodiff::checkpoint::strategy::BalancedCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, DispatchKindConversion, DispatchTensor};
use burn::tensor::{Device, GradientCheckpointingStrategy, Tensor};

use crate::erased::Erased;
use crate::intercept::Source;
use crate::node::{BackwardFn, MOST_INPUTS, Node, Operation, OperationBackwardFn};

pub(crate) trait Graph: Sync {
    fn holds(&self, values: Erased) -> bool;
    /// Of a tensor with autodiff.
    fn id(&self, tensor: Erased) -> NodeId;
    fn record(&self, node: Node, output: Erased) -> Erased;
    fn record_operation(&self, operation: Operation, output: Erased) -> Erased;
}

const GRAPHS: &[&dyn Graph] = &[
    #[cfg(feature = "flex")]
    &On::<burn::backend::Flex>(PhantomData),
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    &On::<burn::backend::Cube>(PhantomData),
    #[cfg(feature = "remote")]
    &On::<burn::backend::Remote>(PhantomData),
];

pub(crate) fn graph_of(tensor: &Erased) -> Option<&'static dyn Graph> {
    GRAPHS.iter().copied().find(|graph| graph.holds(tensor.clone().without_autodiff()))
}

pub(crate) fn id_of(tensor: &Erased) -> Option<NodeId> {
    Some(graph_of(tensor).filter(|_| tensor.is_autodiff())?.id(tensor.clone()))
}

/// Whether this build can record nodes on `device`. It can on those of all of Fulmen's accelerators.
pub fn can_record_on(device: &Device) -> bool {
    graph_of(&Tensor::empty([1], device)).is_some()
}

/// Frees what forward passes without a backward pass have kept. burn does that only after a backward pass.
pub fn free_abandoned_graphs() {
    #[cfg(feature = "flex")]
    drop(Tensor::<1>::zeros([1], &Device::flex().autodiff()).require_grad().backward());
}

struct On<B>(PhantomData<fn() -> B>);

type Balanced<B> = Autodiff<B, BalancedCheckpointing>;

impl<B: Backend> On<B>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Balanced<B>>,
{
    fn values(tensor: Erased) -> FloatTensor<B> {
        tensor.try_into_primitive::<B>().expect("it is on the input's backend, without autodiff")
    }

    fn with_node(tensor: Erased) -> FloatTensor<Balanced<B>> {
        // The strategy is only a label beside the tensor, so one instance serves both.
        let tensor = tensor.with_gradient_checkpointing_strategy(GradientCheckpointingStrategy::Balanced);
        tensor.try_into_primitive::<Balanced<B>>().expect("it is on this backend, with autodiff")
    }

    #[cfg(feature = "flex")]
    fn with_parents<const N: usize>(
        Operation { inputs, strategy, backward }: Operation,
        output: Erased,
    ) -> Erased {
        let mut nodes = inputs.into_iter().map(|input| Some(Self::with_node(input?).node()));
        let parents =
            std::array::from_fn::<_, N, _>(|_| nodes.next().flatten().unwrap_or_else(|| crate::clock::at(0)));
        let step = OperationStep::<B>(backward, PhantomData).prepare::<BalancedCheckpointing>(parents);
        Tensor::from_primitive::<Balanced<B>>(step.compute_bound().stateless(Self::values(output)))
            .with_gradient_checkpointing_strategy(strategy)
    }
}

#[cfg(feature = "flex")]
impl<B: Backend> Graph for On<B>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Balanced<B>>,
{
    fn holds(&self, values: Erased) -> bool {
        values.try_into_primitive::<B>().is_ok()
    }

    fn id(&self, tensor: Erased) -> NodeId {
        Self::with_node(tensor).id()
    }

    fn record(&self, Node { input, earlier, tick, source, backward }: Node, output: Erased) -> Erased {
        let strategy = input.gradient_checkpointing_strategy().expect("the input has autodiff");
        let (input, output) = (Self::with_node(input), Self::values(output));
        let earlier = earlier.map_or_else(|| crate::clock::at(0), |link| Self::with_node(link).node());
        let step = Step::<B>(backward, PhantomData);
        let step = step.prepare::<BalancedCheckpointing>([input.node(), earlier, crate::clock::at(tick)]);
        let step = match source {
            Some(source) => {
                step.memory_bound().retro_forward(Reread::<B>(source, PhantomData)).parents([&input])
            }
            None => step.compute_bound(),
        };
        Tensor::from_primitive::<Balanced<B>>(step.stateless(output))
            .with_gradient_checkpointing_strategy(strategy)
    }

    fn record_operation(&self, operation: Operation, output: Erased) -> Erased {
        // burn's nodes have a fixed number of parents, each of which takes time.
        if operation.inputs.len() <= 4 {
            Self::with_parents::<4>(operation, output)
        } else {
            Self::with_parents::<MOST_INPUTS>(operation, output)
        }
    }
}

struct Step<B>(BackwardFn, PhantomData<fn() -> B>);

impl<B: Backend> Backward<B, 3> for Step<B>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Balanced<B>>,
{
    type State = ();

    fn backward(self, ops: Ops<(), 3>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let found = (self.0)(&mut || Tensor::from_primitive::<B>(gradients.consume::<B>(&ops.node)));
        if let (Some(gradient), [Some(input), ..]) = (found, ops.parents) {
            gradients.register::<B>(input.id, On::<B>::values(gradient));
        }
    }
}

impl<B> fmt::Debug for Step<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a node of Fulmen's")
    }
}

struct OperationStep<B>(OperationBackwardFn, PhantomData<fn() -> B>);

impl<B: Backend, const N: usize> Backward<B, N> for OperationStep<B>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Balanced<B>>,
{
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let found = (self.0)(Tensor::from_primitive::<B>(gradients.consume::<B>(&ops.node)));
        for (input, gradient) in ops.parents.into_iter().zip(found) {
            if let (Some(input), Some(gradient)) = (input, gradient) {
                gradients.register::<B>(input.id, On::<B>::values(gradient));
            }
        }
    }
}

impl<B> fmt::Debug for OperationStep<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an operation of Fulmen's")
    }
}

#[derive(Debug)]
struct Reread<B>(Arc<dyn Source>, PhantomData<fn() -> B>);

impl<B: Backend> RetroForward for Reread<B>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Balanced<B>>,
{
    fn forward(&self, states: &mut BackwardStates, output: NodeId) {
        states.save(output, On::<B>::values(self.0.read()));
    }
}
