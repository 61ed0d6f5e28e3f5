//! How `ops::jit` records a function's two passes on a device, and replays them.

use std::sync::Arc;

use anyhow::Result;
use burn::backend::DispatchTensor;
use burn::tensor::{GradientCheckpointingStrategy, Tensor};

/// A device that can record operations without running them.
pub trait Tracer {
    /// The trace that is kept under `key`. It calls `record` for a new key, and now and then for a known one, whose
    /// trace must then come out the same. The operations that this thread issues in `record` do not run.
    fn trace(&self, key: u64, record: &mut dyn FnMut() -> Traced) -> Result<Arc<dyn Trace>>;

    /// While recording: the draws that follow use the seed at `index` of those that a replay is given.
    fn note_seed(&self, index: usize);
}

/// What went into and came out of the recorded passes.
pub struct Traced {
    /// Each was made by `Tensor::empty` during the recording.
    pub inputs: Vec<DispatchTensor>,
    /// A float tensor.
    pub output: DispatchTensor,
    /// It was made by `Tensor::empty` between the passes, unless the output wants no gradient.
    pub output_gradient: Option<DispatchTensor>,
    /// Of the inputs that [have one](Outline::has_gradient).
    pub gradients: Vec<DispatchTensor>,
    /// What became of the first inputs, which are the module's. They must be unchanged.
    pub module_after: Vec<DispatchTensor>,
    /// It is kept with the trace.
    pub outline: Outline,
}

/// What a caller needs to know of a recorded function.
pub struct Outline {
    /// How many seeds a replay needs.
    pub seeds: usize,
    /// For each input.
    pub has_gradient: Vec<bool>,
    /// That of the output, if it has autodiff.
    pub strategy: Option<GradientCheckpointingStrategy>,
}

/// A recorded function.
pub trait Trace: Send + Sync {
    /// As it was recorded.
    fn outline(&self) -> &Outline;

    /// Queues the forward pass.
    fn replay(self: Arc<Self>, inputs: Vec<DispatchTensor>, seeds: Vec<u64>) -> (Tensor<1>, BackwardPass);
}

/// Turns the output's gradient into those of the inputs that [have one](Outline::has_gradient).
pub type BackwardPass = Box<dyn FnOnce(Tensor<1>) -> Vec<Tensor<1>> + Send>;
