//! How `ops::jit` records a function's two passes on a device, and replays them.

use std::sync::Arc;

use anyhow::Result;
use burn::backend::DispatchTensor;
use burn::tensor::Tensor;

/// A device that can record operations without running them.
pub trait Tracer {
    /// The trace that is kept under `key`. It calls `record` for a new key, and now and then for a known one, whose
    /// trace must then come out the same. The operations that this thread issues in `record` do not run.
    fn trace(&self, key: u64, record: &mut dyn FnMut() -> Result<Traced>) -> Result<Arc<dyn Trace>>;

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
    /// One place for each input.
    pub gradients: Vec<Option<DispatchTensor>>,
    /// How many seeds a replay needs.
    pub seeds: usize,
}

/// A recorded function.
pub trait Trace: Send + Sync {
    /// How many seeds a replay needs.
    fn seeds(&self) -> usize;

    /// Whether the backward pass gives a gradient for the input at `index`.
    fn has_gradient(&self, index: usize) -> bool;

    /// Queues the forward pass.
    fn replay(self: Arc<Self>, inputs: Vec<DispatchTensor>, seeds: Vec<u64>) -> (Tensor<1>, BackwardPass);
}

/// Turns the output's gradient into those of the inputs that [have one](Trace::has_gradient).
pub type BackwardPass = Box<dyn FnOnce(Tensor<1>) -> Vec<Tensor<1>> + Send>;
