//! The weights in bf16, kept from step to step under `bf16-mixed`.
//!
//! A fused optimizer rewrites a weight's copy in the pass that updates it, and a frozen weight's copy never changes.
//! So a step converts only what something else has changed. A copy always equals its weight rounded to the
//! nearest, and so is not saved.

use burn::tensor::kind::BridgeTensor;
use burn::tensor::{DType, FloatDType, Tensor};

use super::Model;
use crate::optim::UpdateKernels;

/// One for each parameter, or none at all.
#[derive(Default)]
pub(crate) struct WorkingCopies(Vec<Option<BridgeTensor>>);

impl WorkingCopies {
    pub(super) fn get(&self, index: usize) -> Option<&BridgeTensor> {
        self.0.get(index)?.as_ref()
    }

    pub(crate) fn take(&mut self, index: usize) -> Option<BridgeTensor> {
        self.0.get_mut(index)?.take()
    }

    pub(crate) fn set(&mut self, index: usize, copy: Option<BridgeTensor>) {
        if let Some(slot) = self.0.get_mut(index) {
            *slot = copy;
        }
    }
}

impl Model {
    /// Makes the copies that are missing. A buffer gets none, since forward passes change it.
    pub(crate) fn make_working_copies(&mut self, kernels: &dyn UpdateKernels) {
        let (layout, mut copies) = (&self.layout, std::mem::take(&mut self.working_copies.0));
        copies.resize(layout.parameters.len(), None);
        self.module().read_stored(&mut |slot, read| {
            let (parameter, copy) = (&layout.parameters[layout.slots[slot]], &mut copies[layout.slots[slot]]);
            if copy.is_none() && parameter.dtype == DType::F32 && !parameter.is_buffer() {
                *copy = Some(kernels.cast(Tensor::from_bridge(read()), FloatDType::BF16).into_bridge());
            }
        });
        self.working_copies.0 = copies;
    }

    /// For an update, which must give them back with the copy of each weight that it changed rewritten or removed.
    pub(crate) fn take_working_copies(&mut self) -> WorkingCopies {
        std::mem::take(&mut self.working_copies)
    }

    pub(crate) fn restore_working_copies(&mut self, copies: WorkingCopies) {
        self.working_copies = copies;
    }
}
