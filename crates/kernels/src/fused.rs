//! Puts a device's fused layer into burn's autodiff graph.

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::tensor::kind::Autodiff;
use burn::tensor::{Shape, Tensor};
use fulmen_autodiff::internal::{Erased, Source, is_tracked, leaf, record_operation, regather, typed};
use fulmen_fused::{Kernels, Layer, Op, Operands, Spec, kernels_of};

/// A layer that a device has for some inputs.
pub(crate) struct Fused {
    kernels: Arc<dyn Kernels>,
    layer: Layer,
    constants: Operands<DispatchTensor>,
}

/// What the backward pass has of an operand.
#[allow(clippy::large_enum_variant, reason = "nearly all are tensors")]
enum Kept {
    Tensor(DispatchTensor),
    /// A gathered weight is gathered again.
    Source(Arc<dyn Source>),
}

impl Fused {
    /// `x` is the first input, and `others` are the shapes of those that may be larger, or empty when it is not.
    pub(crate) fn find<const D: usize>(layer: Layer, x: &Tensor<D>, others: &[Shape]) -> Option<Self> {
        let kernels = kernels_of(x.device())?;
        let others = others.iter().map(|shape| Spec::new(shape.clone(), x.dtype()));
        let inputs: Vec<_> = [Spec::of(x)].into_iter().chain(others).collect();
        (inputs.iter().all(Spec::is_supported) && kernels.has(&layer, &inputs)).then(|| Self {
            kernels,
            layer,
            constants: Vec::new(),
        })
    }

    /// Adds the next of the inputs that follow the differentiable ones.
    pub(crate) fn with<const D: usize, K: Autodiff>(mut self, constant: Option<Tensor<D, K>>) -> Self {
        self.constants.push(constant.map(|tensor| tensor.without_autodiff().into_dispatch()));
        self
    }

    /// For a layer whose only output is like its first input.
    pub(crate) fn map<const D: usize, const N: usize>(self, inputs: [Option<Erased>; N]) -> Tensor<D> {
        let output = Spec::of(inputs[0].as_ref().expect("the first input is present"));
        self.apply(inputs, output, []).0
    }

    /// Gives the first output with autodiff if an input has that, and the `others` without.
    pub(crate) fn apply<const D: usize, const N: usize, const M: usize>(
        self,
        inputs: [Option<Erased>; N],
        output: Spec,
        others: [Option<Spec>; M],
    ) -> (Tensor<D>, [Option<Tensor<1>>; M]) {
        let Self { kernels, layer, constants } = self;
        let strategy = inputs.iter().flatten().find_map(Tensor::gradient_checkpointing_strategy);
        let gathered = inputs.each_ref().map(|input| regather(input.as_ref()?));
        let wanted: [_; N] = std::array::from_fn(|place| {
            let is_frozen = gathered[place].as_ref().is_some_and(|it| it.is_frozen);
            inputs[place].as_ref().is_some_and(is_tracked) && !is_frozen
        });
        let parents = Vec::from_iter(
            inputs.iter().zip(wanted).map(|(input, wanted)| input.as_ref().filter(|_| wanted).cloned()),
        );
        let keeps = |place| wanted.contains(&true) && layer.keeps(place, &wanted);

        let values = inputs.into_iter().map(|input| Some(input?.without_autodiff().into_dispatch()));
        let values: Operands<_> = values.chain(constants).collect();
        let keep = |(place, value): (usize, &Option<DispatchTensor>)| match gathered.get(place) {
            _ if !keeps(place) => None,
            Some(Some(gathered)) => Some(Kept::Source(gathered.source.clone())),
            _ => value.clone().map(Kept::Tensor),
        };
        let mut kept: Operands<_> = values.iter().enumerate().map(keep).collect();
        let outputs =
            kernels.call(Op::Forward(layer), values, [Some(output)].into_iter().chain(others).collect());
        for output in &outputs {
            let output = output.as_ref().filter(|_| keeps(kept.len()));
            kept.push(output.map(|output| Kept::Tensor(output.clone().into_dispatch())));
        }

        let mut outputs = outputs.into_iter();
        let output = outputs.next().flatten().expect("it was asked for");
        let others = std::array::from_fn(|_| outputs.next().flatten());
        if !wanted.contains(&true) {
            return (typed(leaf(output, strategy, false)), others);
        }
        let gradients = parents.iter().map(|parent| parent.as_ref().map(Spec::of)).collect();
        let backward = move |gradient: Erased| {
            let device = gradient.device();
            let kept = kept.into_iter().map(|kept| match kept? {
                Kept::Tensor(tensor) => Some(tensor),
                Kept::Source(source) => Some(source.read().to_device(&device).into_dispatch()),
            });
            let inputs = [Some(gradient.into_dispatch())].into_iter().chain(kept).collect();
            kernels.call(Op::Backward(layer), inputs, gradients)
        };
        (typed(record_operation(parents, output, backward)), others)
    }
}
