//! The model on a process's further devices. A weight stays there until it changes, and those that have changed arrive
//! in a few large copies.

use burn::tensor::{Device, FloatDType, Tensor};
use fulmen_fused::{copy_all_to, separate};

use super::{Model, WorkingCopies};

/// The weights that a replica has on its device.
#[derive(Default)]
pub(super) struct Resident {
    pub(super) copies: WorkingCopies,
    /// The index and the slot of those that arrived last.
    latest: Vec<(usize, usize)>,
}

impl Resident {
    /// A weight that stays would keep alive the whole buffer that it came in, once its neighbours are replaced.
    fn separate_staying(&mut self) {
        let staying = |&(index, slot): &_| Some((index, slot, self.copies.get(index, slot)?.clone()));
        let staying = Vec::from_iter(self.latest.iter().filter_map(staying));
        if staying.len() < self.latest.len() {
            for (index, slot, copy) in staying {
                self.copies.insert(index, slot, separate(Tensor::from_bridge(copy)).into_bridge());
            }
        }
    }
}

impl Model {
    /// Brings the weights on the `nth` further device up to date, in `dtype`.
    pub(crate) fn refresh_replica(&mut self, nth: usize, device: &Device, dtype: FloatDType) {
        self.resident.resize_with(self.resident.len().max(nth + 1), Resident::default);
        let (layout, mut places, mut weights) = (&self.layout, Vec::new(), Vec::new());
        self.module().read_stored(&mut |slot, read| {
            let index = layout.slots[slot];
            // Forward passes change a buffer.
            let can_stay = !layout.parameters[index].is_buffer() && !self.is_sharded(index);
            if can_stay && self.resident[nth].copies.get(index, slot).is_none() {
                places.push((index, slot));
                weights.push(self.in_type(slot, Tensor::from_bridge(read()), dtype));
            }
        });
        if places.is_empty() {
            return;
        }
        let resident = &mut self.resident[nth];
        resident.separate_staying();
        for (&(index, slot), copy) in places.iter().zip(copy_all_to(weights, device)) {
            resident.copies.insert(index, slot, copy.into_bridge());
        }
        resident.latest = places;
    }

    /// Like [`for_evaluation_in`](Self::for_evaluation_in), on the `nth` further device.
    pub(crate) fn replica_on(&self, nth: usize, device: &Device, dtype: FloatDType) -> Self {
        let module = self.module().evaluation_copy().converted(&|slot, tensor| {
            let resident = self.resident.get(nth).and_then(|it| it.copies.get(self.layout.slots[slot], slot));
            resident
                .map_or_else(|| self.in_type(slot, tensor, dtype), |copy| Tensor::from_bridge(copy.clone()))
        });
        self.with(module).on(device)
    }
}
