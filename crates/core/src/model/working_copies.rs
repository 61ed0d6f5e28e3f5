//! The weights in 16 bits, kept from step to step under mixed precision.
//!
//! A fused optimizer rewrites a weight's copy in the pass that updates it, and a frozen weight's copy never changes.
//! So a step converts only what something else has changed. A copy always equals its weight rounded to the
//! nearest, and so is not saved.

use burn::tensor::kind::BridgeTensor;
use burn::tensor::{DType, FloatDType, Tensor};

use super::Model;
use crate::update_kernels::UpdateKernels;

/// For each parameter, a copy for each of its slots, since frozen weights may share an id and not their values.
#[derive(Default)]
pub(crate) struct WorkingCopies(Vec<Vec<(usize, Option<BridgeTensor>)>>);

impl WorkingCopies {
    pub(super) fn get(&self, index: usize, slot: usize) -> Option<&BridgeTensor> {
        self.0.get(index)?.iter().find(|(own, _)| *own == slot)?.1.as_ref()
    }

    pub(super) fn insert(&mut self, index: usize, slot: usize, copy: BridgeTensor) {
        self.0.resize(self.0.len().max(index + 1), Vec::new());
        self.0[index].retain(|(own, _)| *own != slot);
        self.0[index].push((slot, Some(copy)));
    }

    /// Removes a parameter's copies, and gives the first.
    pub(crate) fn take(&mut self, index: usize) -> Option<BridgeTensor> {
        let first = self.0.get_mut(index)?.first_mut()?.1.take();
        self.set(index, None);
        first
    }

    pub(crate) fn set(&mut self, index: usize, copy: Option<BridgeTensor>) {
        self.0.get_mut(index).into_iter().flatten().for_each(|(_, own)| own.clone_from(&copy));
    }
}

impl Model {
    /// Makes the copies that are missing. A buffer gets none, since forward passes change it, and a
    /// shard none, since it is converted when it is gathered.
    pub(crate) fn make_working_copies(&mut self, kernels: &dyn UpdateKernels, dtype: FloatDType) {
        if self.shards.is_some() {
            return;
        }
        let (layout, mut copies) = (&self.layout, std::mem::take(&mut self.working_copies));
        // A GPU puts the copies of one call in one buffer, which a frozen weight would keep after the others have left.
        let mut missing = [const { (Vec::new(), Vec::new()) }; 2];
        self.module().read_stored(&mut |slot, read| {
            let (index, parameter) = (layout.slots[slot], &layout.parameters[layout.slots[slot]]);
            let is_copied =
                parameter.dtype == DType::F32 && !parameter.is_buffer() && parameter.elements() > 0;
            if is_copied && copies.get(index, slot).is_none() {
                let (places, weights) = &mut missing[usize::from(parameter.is_trainable())];
                places.push((index, slot));
                weights.push(Tensor::from_bridge(read()));
            }
        });
        for (places, weights) in missing {
            for ((index, slot), copy) in places.into_iter().zip(kernels.cast(weights, dtype)) {
                copies.insert(index, slot, copy.into_bridge());
            }
        }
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
