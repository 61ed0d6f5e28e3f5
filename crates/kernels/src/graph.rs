//! Puts a kernel into burn's autodiff graph.

use std::fmt;
use std::ops::Deref;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::flex::FlexTensor;
use burn::backend::{Autodiff, AutodiffBackend, Flex, TensorMetadata};
use burn::module::Param;
use burn::tensor::{DType, Device, Tensor, TensorData};

/// A tensor's values in row-major order. Clones share them.
#[derive(Clone)]
pub(crate) struct Values(FlexTensor);

impl Values {
    fn new(tensor: &FlexTensor) -> Self {
        Self(tensor.to_contiguous())
    }

    /// It copies them first if anything else holds them.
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

type Recording = Autodiff<Flex>;

/// A tensor that the kernels can take.
pub(crate) struct Input {
    tensor: burn::backend::tensor::FloatTensor<Recording>,
    has_autodiff: bool,
    pub(crate) wants_gradient: bool,
}

impl Input {
    /// There is none under activation checkpointing, which would be lost on a kernel that keeps its inputs.
    pub(crate) fn new<const D: usize>(tensor: &Tensor<D>) -> Option<Self> {
        let device = tensor.device();
        let has_autodiff = device.is_autodiff();
        let is_on_flex = device.without_autodiff() == Device::flex();
        if !is_on_flex || tensor.dtype() != DType::F32 || tensor.shape().num_elements() == 0 {
            return None;
        }
        let wants_gradient = has_autodiff && tensor.is_tracked();
        let tensor = match has_autodiff {
            true => tensor.clone().try_into_primitive::<Recording>().ok()?,
            false => Recording::from_inner(tensor.clone().try_into_primitive::<Flex>().ok()?),
        };
        Some(Self { tensor, has_autodiff, wants_gradient })
    }

    /// A bias of `length`. Zeros stand in for a layer that has none.
    pub(crate) fn bias(bias: Option<&Param<Tensor<1>>>, length: usize) -> Option<Self> {
        let bias = bias.map_or_else(|| Tensor::zeros([length], &Device::flex()), Param::val);
        Self::new(&bias).filter(|_| bias.dims() == [length])
    }

    pub(crate) fn values(&self) -> Values {
        Values::new(self.tensor.primitive())
    }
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
    let step = Step(Box::new(move |gradient| {
        let mut gradients = backward(Values::new(&gradient));
        std::array::from_fn(|index| Some(gradients[index].take()?.0.reshape(shapes[index].clone())))
    }));
    let prepared = step.prepare::<NoCheckpointing>(inputs.map(|input| input.tensor.node()));
    Tensor::from_primitive::<Recording>(prepared.compute_bound().stateless(output))
}

struct Step<const N: usize>(Box<dyn FnOnce(FlexTensor) -> [Option<FlexTensor>; N] + Send>);

impl<const N: usize> Backward<Flex, N> for Step<N> {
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

impl<const N: usize> fmt::Debug for Step<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tuned kernel")
    }
}
