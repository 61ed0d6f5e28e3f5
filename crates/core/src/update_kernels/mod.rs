//! The contract for a device that makes the update in one pass over memory.

mod multi_tensor;

use burn::tensor::{Device, FloatDType, Tensor};
use fulmen_autodiff::internal::Erased;
pub use multi_tensor::MultiTensor;

/// A device's kernels for everything between the backward pass and the new weights. Each call takes a list, so that
/// a device that queues its work needs a fixed few launches for a whole model.
///
/// With them the engine defers scaling and clipping to the optimizer's pass. They take f32 and 16-bit tensors that
/// have elements.
pub trait UpdateKernels: Send + Sync {
    /// Whether [`update`](Self::update) can rewrite working copies in this type.
    fn keeps_copies_in(&self, dtype: FloatDType) -> bool;

    /// Converts tensors of one type.
    fn cast(&self, tensors: Vec<Erased>, dtype: FloatDType) -> Vec<Erased>;

    /// Adds each of the `gradients` to the flat sum at its index, in f32. A first bf16 term may stay as it is.
    fn accumulate(&self, sums: &mut [Option<Tensor<1>>], gradients: Vec<(usize, Erased)>);

    /// The sum of the squares of each `tensor · scale`, or 0 for an absent one, on `device`. Every rank must get the
    /// same bits from the same values.
    fn sums_of_squares(&self, tensors: Vec<Option<Tensor<1>>>, scale: f64, device: &Device) -> Tensor<1>;

    /// The sum of a vector, on the same terms.
    fn sum(&self, values: Tensor<1>) -> Tensor<1>;

    /// Steps the optimizers, with each gradient first multiplied by `scale` and then clipped.
    fn update(&self, updates: Vec<Update>, scale: f64, clip: Option<&Clip<Tensor<1>>>) -> Vec<Updated>;
}

/// An optimizer that the kernels have.
#[derive(Clone, Copy, Debug)]
pub enum FusedRule {
    /// Adam or AdamW, with two moments.
    Adam(AdamSettings),
    /// SGD, whose only moment is its velocity, if it has momentum.
    Sgd(SgdSettings),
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
    /// The updates of one group have one rule and one rate.
    pub group: usize,
    /// The optimizer.
    pub rule: FusedRule,
    /// The learning rate.
    pub lr: f64,
    /// Which of the parameter's updates this is, from 1.
    pub time: usize,
    /// What is updated, in place unless its storage is shared.
    pub values: Updated,
    /// Flat, and as [`UpdateKernels::accumulate`] left it or in f32.
    pub gradient: Tensor<1>,
}

/// What an update changes. All have the weight's shape.
pub struct Updated {
    /// In 16 bits, it is updated in f32 and rounded to the nearest.
    pub weight: Erased,
    /// The weight rounded to 16 bits, if the steps compute in those.
    pub working_copy: Option<Erased>,
    /// In f32. There are none before the first update.
    pub moments: Vec<Erased>,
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
    pub fn read(&self) -> Clip<f32> {
        match self {
            Self::Clamp(limit) => Clip::Clamp(*limit),
            Self::Multiply(factor) => Clip::Multiply(factor.clone().into_scalar()),
        }
    }
}
