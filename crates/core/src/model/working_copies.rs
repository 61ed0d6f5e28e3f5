//! The weights in bf16, kept from step to step under `bf16-mixed`.
//!
//! A fused optimizer rewrites a weight's copy in the pass that updates it, and a frozen weight's copy never changes.
//! So a step converts only what something else has changed. A copy always equals its weight rounded to the
//! nearest, and so is not saved.

use burn::tensor::kind::BridgeTensor;
use burn::tensor::{DType, FloatDType, Tensor};

use super::Model;
use crate::update_kernels::UpdateKernels;

/// For each parameter, a copy for each of its slots, since frozen weights may share an id and not their values. It
/// is empty under other precisions.
#[derive(Default)]
pub(crate) struct WorkingCopies(Vec<Vec<(usize, Option<BridgeTensor>)>>);

impl WorkingCopies {
    pub(super) fn get(&self, index: usize, slot: usize) -> Option<&BridgeTensor> {
        self.0.get(index)?.iter().find(|(own, _)| *own == slot)?.1.as_ref()
    }

    /// Removes a parameter's copies, and gives the first.
    pub(crate) fn take(&mut self, index: usize) -> Option<BridgeTensor> {
        self.0.get_mut(index)?.iter_mut().map(|(_, copy)| copy.take()).reduce(|first, _| first)?
    }

    pub(crate) fn set(&mut self, index: usize, copy: Option<BridgeTensor>) {
        self.0.get_mut(index).into_iter().flatten().for_each(|(_, own)| own.clone_from(&copy));
    }
}

impl Model {
    /// Makes the copies that are missing. A buffer gets none, since forward passes change it, and a
    /// shard none, since it is converted when it is gathered.
    pub(crate) fn make_working_copies(&mut self, kernels: &dyn UpdateKernels) {
        if self.shards.is_some() {
            return;
        }
        let (layout, mut copies) = (&self.layout, std::mem::take(&mut self.working_copies));
        copies.0.resize(layout.parameters.len(), Vec::new());
        self.module().read_stored(&mut |slot, read| {
            let (index, parameter) = (layout.slots[slot], &layout.parameters[layout.slots[slot]]);
            if parameter.dtype == DType::F32 && !parameter.is_buffer() && copies.get(index, slot).is_none() {
                let copy = kernels.cast(Tensor::from_bridge(read()), FloatDType::BF16).into_bridge();
                copies.0[index].retain(|(own, _)| *own != slot);
                copies.0[index].push((slot, Some(copy)));
            }
        });
        self.working_copies = copies;
    }

    /// For an update, which must give them back with the copy of each weight that it changed rewritten or removed.
    pub(crate) fn take_working_copies(&mut self) -> WorkingCopies {
        std::mem::take(&mut self.working_copies)
    }

    pub(crate) fn restore_working_copies(&mut self, copies: WorkingCopies) {
        self.working_copies = copies;
    }
}
