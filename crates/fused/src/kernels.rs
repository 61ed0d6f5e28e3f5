//! What a device implements, and how callers find that.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Shape, Tensor};

use crate::{Layer, Op, Tracer};

/// A call's inputs or outputs, each in the place that its [`Op`] gives it.
pub type Operands<T> = Vec<Option<T>>;

/// The shape and the type of an output.
#[derive(Clone, Debug)]
pub struct Spec {
    /// It has elements.
    pub shape: Shape,
    /// f32, f16 or bf16.
    pub dtype: DType,
}

impl Spec {
    /// One with this shape and type.
    pub fn new(shape: impl Into<Shape>, dtype: DType) -> Self {
        Self { shape: shape.into(), dtype }
    }

    /// One like `tensor`.
    pub fn of<const D: usize>(tensor: &Tensor<D>) -> Self {
        Self::new(tensor.shape(), tensor.dtype())
    }

    /// Whether kernels take such a tensor.
    pub fn is_supported(&self) -> bool {
        matches!(self.dtype, DType::F32 | DType::F16 | DType::BF16) && self.shape.num_elements() > 0
    }
}

/// One device's implementation of every [`Op`], but for the layers that it turns down.
pub trait Kernels: Send + Sync {
    /// Whether it has both passes of `layer` for these differentiable inputs.
    fn has(&self, layer: &Layer, inputs: &[Spec]) -> bool;

    /// Queues `op`, and gives a tensor for each of the `outputs`, with its rank erased. An input that has no
    /// clone may be overwritten.
    fn call(&self, op: Op, inputs: Operands<DispatchTensor>, outputs: Operands<Spec>) -> Operands<Tensor<1>>;

    /// The same for an `op` with one output.
    fn call_for_one(&self, op: Op, inputs: Operands<DispatchTensor>, output: Spec) -> Tensor<1> {
        self.call(op, inputs, vec![Some(output)]).pop().flatten().expect("it was asked for")
    }

    /// Whether the outputs of one call may be parts of one buffer, which each of them then keeps alive.
    fn gives_views(&self) -> bool {
        false
    }

    /// Copies a float tensor from another device to this `device`.
    fn receive(&self, tensor: Tensor<1>, device: &Device) -> Tensor<1> {
        tensor.to_device(device)
    }

    /// If the device can replay a function.
    fn tracer(&self) -> Option<&dyn Tracer> {
        None
    }
}

/// A line of a device's profile.
#[derive(Clone, Debug)]
pub struct KernelTime {
    /// As the device's compiler calls the kernel.
    pub name: String,
    /// How often it ran.
    pub launches: usize,
    /// The time of all those runs.
    pub time: Duration,
}

static REGISTERED: RwLock<Vec<(Device, Arc<dyn Kernels>)>> = RwLock::new(Vec::new());

/// Sets the kernels of a `device` without autodiff, or removes them. They outlast the run, as its model does.
pub fn register(device: &Device, kernels: Option<Arc<dyn Kernels>>) {
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    registered.retain(|(known, _)| known != device);
    registered.extend(kernels.map(|kernels| (device.clone(), kernels)));
}

/// The kernels of `device`, if an accelerator has opened it and has some.
pub fn kernels_of(device: Device) -> Option<Arc<dyn Kernels>> {
    let (registered, device) =
        (REGISTERED.read().unwrap_or_else(PoisonError::into_inner), device.without_autodiff());
    registered.iter().find(|(known, _)| *known == device).map(|(_, kernels)| kernels.clone())
}
