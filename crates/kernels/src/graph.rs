//! Puts a kernel into burn's autodiff graph.

use std::fmt;
use std::ops::Deref;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::flex::FlexTensor;
use burn::backend::{
    Autodiff, AutodiffBackend, DispatchKindConversion, DispatchTensor, Flex, TensorMetadata,
};
use burn::tensor::{DType, Device, GradientCheckpointingStrategy, Tensor, TensorData};

/// A tensor's values in row-major order. Clones share them.
#[derive(Clone)]
pub(crate) struct Values(FlexTensor);

impl Values {
    fn new(tensor: &FlexTensor) -> Self {
        Self(tensor.to_contiguous())
    }

    /// Copies the values first if they are shared.
    pub(crate) fn make_mut(&mut self) -> &mut [f32] {
        self.0.storage_mut()
    }
}

impl From<Vec<f32>> for Values {
    fn from(values: Vec<f32>) -> Self {
        let length = values.len();
        Self(FlexTensor::from_data(TensorData::new(values, [length])))
    }
}

impl Deref for Values {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.storage()
    }
}

type AutodiffFlex = Autodiff<Flex>;

/// A tensor that the kernels can take.
pub(crate) struct Input {
    tensor: burn::backend::tensor::FloatTensor<AutodiffFlex>,
    has_autodiff: bool,
    pub(crate) wants_gradient: bool,
}

impl Input {
    /// Also `None` under activation checkpointing, since a kernel keeps its inputs and so would save no memory.
    pub(crate) fn new<const D: usize>(tensor: &Tensor<D>) -> Option<Self> {
        let has_autodiff = tensor.is_autodiff();
        if !is_on_flex(tensor) || tensor.dtype() != DType::F32 || tensor.shape().num_elements() == 0 {
            return None;
        }
        let wants_gradient = has_autodiff && tensor.is_tracked();
        let tensor = match has_autodiff {
            true => tensor.clone().try_into_primitive::<AutodiffFlex>().ok()?,
            false => AutodiffFlex::from_inner(tensor.clone().try_into_primitive::<Flex>().ok()?),
        };
        Some(Self { tensor, has_autodiff, wants_gradient })
    }

    /// Zeros that want no gradient, which stand in for an input that is absent.
    pub(crate) fn zeros(length: usize) -> Self {
        let tensor = AutodiffFlex::from_inner(Values::from(vec![0.0; length]).0);
        Self { tensor, has_autodiff: false, wants_gradient: false }
    }

    pub(crate) fn bias(bias: Option<&Tensor<1>>, length: usize) -> Option<Self> {
        bias.map_or_else(|| Some(Self::zeros(length)), Self::new)
    }

    pub(crate) fn values(&self) -> Values {
        Values::new(self.tensor.primitive())
    }

    /// The values of a matrix in column-major order, if that is how they lie in memory.
    pub(crate) fn values_by_column(&self) -> Option<Values> {
        let transposed = self.tensor.primitive().transpose(0, 1);
        (transposed.is_contiguous() && !self.tensor.primitive().is_contiguous())
            .then(|| Values::new(&transposed))
    }
}

pub(crate) fn is_on_flex<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.device().without_autodiff() == Device::flex()
}

/// Makes a tensor of a kernel's `output`. `backward` turns its gradient into those of the `inputs` that want one.
pub(crate) fn record<const N: usize, const D: usize>(
    inputs: [Input; N],
    (output, shape): (Vec<f32>, [usize; D]),
    backward: impl FnOnce(Values) -> [Option<Values>; N] + Send + 'static,
) -> Tensor<D> {
    let output = FlexTensor::from_data(TensorData::new(output, shape));
    if !inputs.iter().any(|input| input.has_autodiff) {
        return Tensor::from_primitive::<Flex>(output);
    }
    let shapes = inputs.each_ref().map(|input| input.tensor.shape());
    let step = BackwardFn(Box::new(move |gradient| {
        let mut gradients = backward(Values::new(&gradient));
        std::array::from_fn(|index| Some(gradients[index].take()?.0.reshape(shapes[index].clone())))
    }));
    let prepared = step.prepare::<NoCheckpointing>(inputs.map(|input| input.tensor.node()));
    Tensor::from_primitive::<AutodiffFlex>(prepared.compute_bound().stateless(output))
}

/// Records `output` as a function of `x`, which is tracked and on Flex. Unlike [`record`] it takes every float type
/// and works under activation checkpointing. `output` and the tensors of `backward` have no autodiff.
pub(crate) fn record_unary<const D: usize>(
    x: Tensor<D>,
    output: Tensor<D>,
    backward: impl FnOnce(Tensor<D>) -> Tensor<D> + Send + 'static,
) -> Tensor<D> {
    fn primitive<const D: usize>(tensor: Tensor<D>) -> FlexTensor {
        tensor.try_into_primitive::<Flex>().expect("it is on Flex, without autodiff")
    }
    fn with<C: CheckpointStrategy, const D: usize>(
        x: Tensor<D>,
        output: FlexTensor,
        step: BackwardFn<1>,
    ) -> Tensor<D>
    where
        DispatchTensor: DispatchKindConversion<Autodiff<Flex, C>>,
    {
        let x = x.try_into_primitive::<Autodiff<Flex, C>>().expect("it is on Flex, with this strategy");
        Tensor::from_primitive::<Autodiff<Flex, C>>(
            step.prepare::<C>([x.node()]).compute_bound().stateless(output),
        )
    }
    let step = BackwardFn(Box::new(|gradient| {
        [Some(primitive(backward(Tensor::from_primitive::<Flex>(gradient))))]
    }));
    match x.gradient_checkpointing_strategy() {
        Some(GradientCheckpointingStrategy::Balanced) => {
            with::<BalancedCheckpointing, D>(x, primitive(output), step)
        }
        _ => with::<NoCheckpointing, D>(x, primitive(output), step),
    }
}

struct BackwardFn<const N: usize>(Box<dyn FnOnce(FlexTensor) -> [Option<FlexTensor>; N] + Send>);

impl<const N: usize> Backward<Flex, N> for BackwardFn<N> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let found = (self.0)(gradients.consume::<Flex>(&ops.node));
        for (parent, gradient) in ops.parents.into_iter().zip(found) {
            if let Some(parent) = parent {
                gradients.register::<Flex>(parent.id, gradient.expect("a kernel gives what is wanted"));
            }
        }
    }
}

impl<const N: usize> fmt::Debug for BackwardFn<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tuned kernel")
    }
}
