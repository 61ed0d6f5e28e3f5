//! Dropout with a mask that is a hash of each element's place.
//!
//! burn's generator gives one number at a time, on one thread. This mask takes one draw from it, is computed in
//! vectors on all threads, and is computed again for the backward pass, so it is never kept.

use burn::tensor::{DType, Device, Distribution, Tensor};

use crate::floats::Floats;
use crate::graph::{Input, record};
use crate::output::Output;
use crate::threads::{self, ELEMENTS_IN_TASK};
use crate::values::Values;

pub(crate) fn dropout<const D: usize>(x: &Tensor<D>, mask: DropoutMask) -> Option<Tensor<D>> {
    let (input, shape) = (Input::new(x)?, x.dims());
    let output = mask.apply(input.values().floats(), shape[D - 1]);
    Some(record([input], (output, shape), move |gradient| {
        [Some(mask.apply(gradient.floats(), shape[D - 1]))]
    }))
}

#[derive(Clone, Copy)]
pub(crate) struct DropoutMask {
    key: u64,
    /// An element whose hash is below this is dropped.
    threshold: u32,
    /// What the others are multiplied by.
    factor: f32,
}

impl DropoutMask {
    pub(crate) fn draw(probability: f64) -> Self {
        let draws =
            Tensor::<1>::random([4], Distribution::Default, (&Device::flex(), DType::F32)).into_data();
        Self {
            key: draws.iter::<f32>().fold(0, |key, draw| split_mix(key ^ u64::from(draw.to_bits()))),
            threshold: (probability * (1_u64 << 32) as f64) as u32,
            factor: (1.0 - probability).recip() as f32,
        }
    }

    fn apply(self, x: Floats, width: usize) -> Values {
        let (rows, mut output) = (ELEMENTS_IN_TASK.div_ceil(width), Output::new(x.len(), x.dtype()));
        threads::map(output.chunks(rows * width), |task, block| {
            block.write(
                #[inline(always)]
                |output| {
                    x.chunk(task, rows * width).widen_into(output);
                    for (row, values) in (task * rows..).zip(output.chunks_mut(width)) {
                        self.apply_to_row(row, values);
                    }
                },
            );
        });
        output.into()
    }

    /// `values` are the first of the `row`, which runs along the last axis.
    #[inline(always)]
    pub(super) fn apply_to_row(self, row: usize, values: &mut [f32]) {
        let key = split_mix(self.key.wrapping_add(split_mix(row as u64)));
        for (column, value) in values.iter_mut().enumerate() {
            // MurmurHash3's finalizer, with half of the key going into each multiplication.
            let mut hash = (column as u32).wrapping_mul(0x9e37_79b9).wrapping_add(key as u32);
            hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
            hash = (hash ^ hash >> 13 ^ (key >> 32) as u32).wrapping_mul(0xc2b2_ae35);
            // A product, so that a NaN is not lost.
            *value *= if hash ^ hash >> 16 < self.threshold { 0.0 } else { self.factor };
        }
    }
}

/// The output function of Steele, Lea and Flood's SplitMix64.
#[inline(always)]
fn split_mix(state: u64) -> u64 {
    let mut bits = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
