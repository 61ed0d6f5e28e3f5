//! Float tensors of any rank.

use burn::backend::Dispatch;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::{GradientCheckpointingStrategy, Shape, Tensor};

/// A tensor of any rank. Only its type, its device and its autodiff state may be changed in this form.
pub type Erased = Tensor<1>;

/// Forgets the rank.
pub fn erase<const D: usize>(tensor: Tensor<D>) -> Erased {
    Tensor::from_bridge(tensor.into_bridge())
}

/// Undoes [`erase`].
pub fn typed<const D: usize>(tensor: Erased) -> Tensor<D> {
    Tensor::from_bridge(tensor.into_bridge())
}

/// To any rank.
pub fn reshape(tensor: Erased, shape: Shape) -> Erased {
    Tensor::from_dispatch(Dispatch::float_reshape(tensor.into_dispatch(), shape))
}

/// To one dimension.
pub fn flat(tensor: Erased) -> Tensor<1> {
    let shape = tensor.shape();
    if shape.num_dims() == 1 { tensor } else { reshape(tensor, [shape.num_elements()].into()) }
}

/// Makes zeros like `tensor` later, without keeping it.
pub(crate) fn later_zeros(tensor: &Erased) -> impl FnOnce() -> Erased + Send + use<> {
    let (shape, device, dtype) = (tensor.shape(), tensor.device().without_autodiff(), tensor.dtype());
    move || reshape(Tensor::zeros([shape.num_elements()], (&device, dtype)), shape)
}

/// The values with no history, and with autodiff if there is a `strategy`.
pub fn leaf(tensor: Erased, strategy: Option<GradientCheckpointingStrategy>, is_tracked: bool) -> Erased {
    let values = tensor.without_autodiff();
    let Some(strategy) = strategy else { return values };
    let leaf = values.autodiff().with_gradient_checkpointing_strategy(strategy);
    if is_tracked { leaf.require_grad() } else { leaf }
}

/// Whether it has autodiff, and a gradient could reach a leaf through it.
pub fn is_tracked(tensor: &Erased) -> bool {
    tensor.is_autodiff() && tensor.dtype().is_float() && tensor.is_tracked()
}

/// Fails where burn's signatures allow no error. The trainer catches it whole, and nothing is printed.
pub fn raise(error: anyhow::Error) -> ! {
    std::panic::resume_unwind(Box::new(error))
}
