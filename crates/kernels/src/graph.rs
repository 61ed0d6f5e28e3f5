//! Puts a kernel into burn's autodiff graph.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::flex::FlexTensor;
use burn::backend::{Autodiff, AutodiffBackend, Flex, TensorMetadata};
use burn::tensor::GradientCheckpointingStrategy::{self, Disabled};
use burn::tensor::{DType, Device, Tensor};
use fulmen_autodiff::internal::{Source, regather};

use crate::values::{Order, Values};

type AutodiffFlex = Autodiff<Flex>;
type AutodiffTensor = burn::backend::tensor::FloatTensor<AutodiffFlex>;

thread_local! {
    /// Makes the kernels turn down tensors under burn's checkpointing, so that tests reach the portable operations
    /// in f32 and bf16 without another backend.
    pub static DECLINES_CHECKPOINTED: Cell<bool> = const { Cell::new(false) };
}

/// A tensor that the kernels can take.
pub(crate) struct Input {
    tensor: AutodiffTensor,
    /// There is none without autodiff.
    checkpointing: Option<GradientCheckpointingStrategy>,
    /// For a gathered weight, which must not be kept.
    source: Option<Arc<dyn Source>>,
    pub(crate) wants_gradient: bool,
}

impl Input {
    pub(crate) fn new<const D: usize>(tensor: &Tensor<D>) -> Option<Self> {
        let is_known_type = matches!(tensor.dtype(), DType::F32 | DType::BF16);
        if !is_on_flex(tensor) || !is_known_type || tensor.shape().num_elements() == 0 {
            return None;
        }
        let (checkpointing, gathered) = (tensor.gradient_checkpointing_strategy(), regather(tensor));
        if checkpointing.is_some_and(|it| it != Disabled) && DECLINES_CHECKPOINTED.get() {
            return None;
        }
        let has_node = checkpointing.is_some() && gathered.as_ref().is_none_or(|it| !it.is_frozen);
        let wants_gradient = has_node && tensor.is_tracked();
        let tensor = match has_node {
            // The strategy is only a label beside the tensor, and a kernel does the same under either.
            true => tensor
                .clone()
                .with_gradient_checkpointing_strategy(Disabled)
                .try_into_primitive::<AutodiffFlex>()
                .ok()?,
            false => {
                AutodiffFlex::from_inner(tensor.clone().without_autodiff().try_into_primitive::<Flex>().ok()?)
            }
        };
        Some(Self { tensor, checkpointing, source: gathered.map(|it| it.source), wants_gradient })
    }

    /// Zeros that want no gradient, which stand in for an input that is absent.
    pub(crate) fn zeros(length: usize) -> Self {
        let tensor = AutodiffFlex::from_inner(FlexTensor::zeros([length].into(), DType::F32));
        Self { tensor, checkpointing: None, source: None, wants_gradient: false }
    }

    /// Keeps a weight's `values` for the backward pass. A gathered weight is gathered and `read` again instead.
    pub(crate) fn save<T, F: FnOnce(&Self) -> T>(
        &self,
        values: T,
        read: F,
    ) -> impl FnOnce() -> T + use<T, F> {
        let saved = self.source.clone().ok_or(values);
        move || match saved {
            Ok(source) => read(&Self::new(&source.read()).expect("the kernel has taken it before")),
            Err(values) => values,
        }
    }

    pub(crate) fn bias(bias: Option<&Tensor<1>>, length: usize) -> Option<Self> {
        bias.map_or_else(|| Some(Self::zeros(length)), Self::new)
    }

    pub(crate) fn values(&self) -> Values {
        Values::new(self.tensor.primitive(), Order::RowMajor)
    }

    pub(crate) fn values_in(&self, order: Order) -> Values {
        Values::new(self.tensor.primitive(), order)
    }

    /// For a kernel that takes any order.
    pub(crate) fn order(&self) -> Order {
        Order::of(self.tensor.primitive())
    }

    /// The values of a matrix in column-major order, if that is how they lie in memory.
    pub(crate) fn values_by_column(&self) -> Option<Values> {
        let transposed = self.tensor.primitive().transpose(0, 1);
        (transposed.is_contiguous() && !self.tensor.primitive().is_contiguous())
            .then(|| Values::new(&transposed, Order::RowMajor))
    }
}

pub(crate) fn is_on_flex<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.device().without_autodiff() == Device::flex()
}

/// Makes a tensor of a kernel's `output`. `backward` gets its gradient, in the output's order, and turns that into
/// the gradients of the `inputs` that want one.
pub(crate) fn record<const N: usize, const D: usize>(
    inputs: [Input; N],
    output: (Values, [usize; D]),
    backward: impl FnOnce(Values) -> [Option<Values>; N] + Send + 'static,
) -> Tensor<D> {
    record_step(inputs, output, |gradient, _| backward(gradient))
}

/// Like [`record`], but `backward` also gets the gradient that the input has so far, if any, and returns the sum.
/// That spares a pass over a large input of which the kernel read little.
pub(crate) fn record_accumulating<const D: usize>(
    input: Input,
    output: (Values, [usize; D]),
    backward: impl FnOnce(Values, Option<Values>) -> Values + Send + 'static,
) -> Tensor<D> {
    // burn finds a gradient by its tensor, but never frees an abandoned graph that holds one of its own tensors. So
    // the thread holds it, until the backward pass or a call with one as large. Without it, burn adds the gradients.
    thread_local! {
        static HELD: RefCell<Arc<Mutex<Option<AutodiffTensor>>>> = RefCell::default();
    }
    let size = |tensor: &AutodiffTensor| tensor.shape().num_elements();
    let handle = HELD.with_borrow_mut(|held| {
        let held_size = held.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map_or(0, size);
        if !input.wants_gradient || input.source.is_some() || size(&input.tensor) < held_size {
            return Weak::new();
        }
        *held = Arc::new(Mutex::new(Some(input.tensor.clone())));
        Arc::downgrade(held)
    });
    record_step([input], output, move |gradient, gradients| {
        let tensor = handle.upgrade().and_then(|it| it.lock().unwrap_or_else(PoisonError::into_inner).take());
        let so_far = tensor.and_then(|tensor| gradients.remove::<Flex>(&tensor));
        [Some(backward(gradient, so_far.map(|tensor| Values::new(&tensor, Order::RowMajor))))]
    })
}

fn record_step<const N: usize, const D: usize>(
    inputs: [Input; N],
    (output, shape): (Values, [usize; D]),
    backward: impl FnOnce(Values, &mut Gradients) -> [Option<Values>; N] + Send + 'static,
) -> Tensor<D> {
    let (order, output) = (output.order(), output.into_tensor(shape.into()));
    let Some(checkpointing) = inputs.iter().find_map(|input| input.checkpointing) else {
        return Tensor::from_primitive::<Flex>(output);
    };
    let shapes = inputs.each_ref().map(|input| input.tensor.shape());
    let step = BackwardFn(Box::new(move |gradient, gradients| {
        let mut found = backward(Values::new(&gradient, order), gradients);
        std::array::from_fn(|index| Some(found[index].take()?.into_tensor(shapes[index].clone())))
    }));
    let prepared = step.prepare::<NoCheckpointing>(inputs.map(|input| input.tensor.node()));
    Tensor::from_primitive::<AutodiffFlex>(prepared.compute_bound().stateless(output))
        .with_gradient_checkpointing_strategy(checkpointing)
}

type Step<const N: usize> = dyn FnOnce(FlexTensor, &mut Gradients) -> [Option<FlexTensor>; N] + Send;

struct BackwardFn<const N: usize>(Box<Step<N>>);

impl<const N: usize> Backward<Flex, N> for BackwardFn<N> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let found = (self.0)(gradients.consume::<Flex>(&ops.node), gradients);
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
