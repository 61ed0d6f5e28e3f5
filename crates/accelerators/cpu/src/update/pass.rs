//! The pass over one parameter. Each piece is widened, scaled, clipped, updated and rounded while it is in the cache.

use burn::backend::TensorMetadata;
use burn::backend::flex::FlexTensor;
use burn::tensor::{DType, Tensor, bf16};
use fulmen_core::internal::Clip;
use fulmen_kernels::internal::{map, round, vectorized, widen};

use super::storage;

/// Enough to be worth another thread's while.
const ELEMENTS_IN_TASK: usize = 1 << 15;
const ELEMENTS_IN_PIECE: usize = 256;

pub(super) struct Pass {
    pub(super) weight: FlexTensor,
    pub(super) working_copy: Option<FlexTensor>,
    pub(super) gradient: Gradient,
}

impl Pass {
    pub(super) fn zeros(&self) -> FlexTensor {
        FlexTensor::zeros(self.weight.shape(), DType::F32)
    }
}

pub(super) struct Gradient {
    values: FlexTensor,
    scale: f32,
    clip: Option<Clip<f32>>,
}

impl Gradient {
    pub(super) fn new(values: Tensor<1>, scale: f64, clip: Option<Clip<f32>>) -> Self {
        Self { values: storage(values), scale: scale as f32, clip }
    }

    /// Gives `visit` each piece of the f32 `buffers` with that of the gradient, and then rounds the first buffer into
    /// the `working_copy`. It returns the sum of what `visit` gives, in a fixed order.
    /// Mark `visit` `#[inline(always)]`.
    pub(super) fn sweep<const N: usize>(
        &self,
        buffers: [&mut FlexTensor; N],
        working_copy: Option<&mut FlexTensor>,
        visit: impl Fn([&mut [f32]; N], &[f32]) -> f32 + Sync + Copy,
    ) -> f64 {
        let length = self.values.layout().num_elements();
        let mut chunks = buffers.map(|buffer| buffer.storage_mut::<f32>().chunks_mut(ELEMENTS_IN_TASK));
        let mut copies = working_copy.map(|copy| copy.storage_mut::<bf16>().chunks_mut(ELEMENTS_IN_TASK));
        let tasks = (0..length).step_by(ELEMENTS_IN_TASK).map(|first| {
            let chunks =
                chunks.each_mut().map(|chunks| chunks.next().expect("it is as long as the gradient"));
            (first..length.min(first + ELEMENTS_IN_TASK), chunks, copies.as_mut().and_then(Iterator::next))
        });
        let sums = map(tasks, |_, (range, mut chunks, mut copy)| {
            vectorized(
                #[inline(always)]
                || {
                    // A copy of its own, so that the compiler knows that no store changes what it has captured.
                    let (visit, mut room, mut sum) = (visit, [0.0; ELEMENTS_IN_PIECE], 0.0);
                    for start in (0..range.len()).step_by(ELEMENTS_IN_PIECE) {
                        let piece = start..range.len().min(start + ELEMENTS_IN_PIECE);
                        let gradient = self.piece(range.start + start, &mut room[..piece.len()]);
                        sum += f64::from(visit(
                            chunks.each_mut().map(|chunk| &mut chunk[piece.clone()]),
                            gradient,
                        ));
                        if let (Some(copy), Some(exact)) = (&mut copy, chunks.first()) {
                            for (copy, &exact) in copy[piece.clone()].iter_mut().zip(&exact[piece]) {
                                *copy = round(exact);
                            }
                        }
                    }
                    sum
                },
            )
        });
        sums.into_iter().sum()
    }

    /// As many final values from `first` on as there is `room` for.
    #[inline(always)]
    fn piece<'a>(&'a self, first: usize, room: &'a mut [f32]) -> &'a [f32] {
        let (range, scale) = (first..first + room.len(), self.scale);
        if self.values.dtype() == DType::BF16 {
            for (value, &stored) in room.iter_mut().zip(&self.values.storage()[range]) {
                *value = widen(stored) * scale;
            }
        } else if scale == 1.0 && self.clip.is_none() {
            return &self.values.storage()[range];
        } else {
            for (value, stored) in room.iter_mut().zip(&self.values.storage::<f32>()[range]) {
                *value = stored * scale;
            }
        }
        match self.clip {
            Some(Clip::Clamp(limit)) => {
                for value in &mut *room {
                    *value = value.clamp(-limit as f32, limit as f32);
                }
            }
            Some(Clip::Multiply(factor)) => {
                for value in &mut *room {
                    *value *= factor;
                }
            }
            None => {}
        }
        room
    }
}
