//! The contract for a device that makes the update in one pass over memory.

use std::sync::Arc;

use burn::optim::{DynOptimizer, DynState};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{FloatDType, Tensor};

/// A synchronous device's kernels for everything between the backward pass and the new weights.
///
/// With them the engine leaves a bf16 gradient as it is, and defers scaling and clipping to the optimizer's pass.
/// Each kernel gives the bits that burn's operations would, but for the order of a sum. All take f32 and bf16.
pub trait UpdateKernels: Send + Sync {
    /// It keeps the shape, whatever the tensor's true rank.
    fn cast(&self, tensor: Tensor<1>, dtype: FloatDType) -> Tensor<1>;

    /// `sum + term` in f32.
    fn add(&self, sum: Tensor<1>, term: Tensor<1>) -> Tensor<1>;

    /// The sum of the squares of `tensor · scale`, in an order that depends only on its length.
    fn sum_of_squares(&self, tensor: Tensor<1>, scale: f64) -> f32;

    /// Adam or AdamW.
    fn adam(&self, settings: &AdamSettings) -> Arc<dyn FusedOptimizer>;

    /// SGD.
    fn sgd(&self, settings: &SgdSettings) -> Arc<dyn FusedOptimizer>;
}

/// Its state must flatten to the same names as that of burn's optimizer, so that checkpoints move between devices.
pub trait FusedOptimizer: DynOptimizer {
    /// Updates a parameter that has `rank` dimensions.
    fn step_fused(&self, rank: usize, update: Update, state: Option<DynState>) -> (Weight, DynState);
}

/// The settings of Adam or AdamW, for an accelerator with a fused update. The defaults are PyTorch's Adam.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamSettings {
    /// The decay rates of the two moments.
    pub betas: (f64, f64),
    /// The term that keeps the denominator above 0.
    pub epsilon: f64,
    /// The weight decay.
    pub weight_decay: f64,
    /// Whether the decay shrinks the weight (AdamW) or is added to the gradient (Adam).
    pub is_decoupled: bool,
}

impl Default for AdamSettings {
    fn default() -> Self {
        Self { betas: (0.9, 0.999), epsilon: 1e-8, weight_decay: 0.0, is_decoupled: false }
    }
}

/// The settings of SGD, with PyTorch's meanings.
#[derive(Clone, Copy, Debug, Default)]
pub struct SgdSettings {
    /// With 0 there is no velocity.
    pub momentum: f64,
    /// Whether the momentum is Nesterov's.
    pub nesterov: bool,
    /// The multiple of the weight that is added to the gradient.
    pub decay: f64,
}

/// One parameter's update.
pub struct Update {
    /// The learning rate.
    pub lr: f64,
    /// What is updated, in place unless its storage is shared.
    pub weight: Weight,
    /// Flattened, in f32 or bf16.
    pub gradient: Tensor<1>,
    /// The gradient is first multiplied by this,
    pub scale: f64,
    /// and then clipped.
    pub clip: Option<Clip<f32>>,
}

/// A parameter's value.
pub struct Weight {
    /// In f32.
    pub exact: BridgeTensor,
    /// The same rounded to bf16, if the steps compute in that.
    pub working_copy: Option<BridgeTensor>,
}

/// What clipping does to each element of a gradient.
#[derive(Clone, Copy)]
pub enum Clip<Factor> {
    /// Keeps it between this limit and its negative.
    Clamp(f64),
    /// Multiplies it.
    Multiply(Factor),
}

impl Clip<Tensor<1>> {
    pub(crate) fn apply(&self, gradient: Tensor<1>) -> Tensor<1> {
        match self {
            Self::Clamp(limit) => gradient.clamp(-limit, *limit),
            Self::Multiply(factor) => {
                let factor = factor.clone().to_device(&gradient.device());
                gradient * factor
            }
        }
    }

    /// It waits for the device.
    pub(crate) fn read(&self) -> Clip<f32> {
        match self {
            Self::Clamp(limit) => Clip::Clamp(*limit),
            Self::Multiply(factor) => Clip::Multiply(factor.clone().into_scalar()),
        }
    }
}
