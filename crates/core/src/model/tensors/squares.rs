//! The sums of squares that a norm is made of, in an order that does not vary.

use burn::tensor::{Device, Tensor};

use super::{Deferred, Tensors};
use crate::model::Part;

/// Flex sums longer tensors in parallel, in an order that varies.
const LONGEST_ORDERED_SUM: usize = 1 << 21;

fn squares_in_chunks(tensor: &Tensor<1>, device: &Device) -> impl Iterator<Item = Tensor<1>> {
    tensor
        .clone()
        .split(LONGEST_ORDERED_SUM, 0)
        .into_iter()
        .map(|chunk| chunk.square().sum().to_device(device))
}

impl Tensors {
    /// Partial sums of the squares on `device`, in the model's order, unless there are no tensors. A shard
    /// has zeros for other ranks' parameters, so that the total does not depend on which rank owns which.
    pub(crate) fn squares(&self, device: &Device) -> Option<Tensor<1>> {
        if let Some(part) = self.part {
            return Some(self.squares_of_part(part, device));
        }
        if let Some(Deferred { kernels, scale, .. }) = &self.deferred {
            let counted = self.values.iter().filter(|value| value.is_some() || self.is_remote.is_some());
            let tensors = Vec::from_iter(counted.cloned());
            return (!tensors.is_empty()).then(|| kernels.sums_of_squares(tensors, *scale, device));
        }
        let mut sums = Vec::new();
        for (index, parameter) in self.layout.parameters.iter().enumerate() {
            match self.at(index) {
                Some(tensor) => sums.extend(squares_in_chunks(tensor, device)),
                None if self.is_remote.is_some() => {
                    sums.push(Tensor::zeros([parameter.elements().div_ceil(LONGEST_ORDERED_SUM)], device));
                }
                None => {}
            }
        }
        (!sums.is_empty()).then(|| Tensor::cat(sums, 0))
    }

    /// One sum for each parameter. Buffers are whole on every rank, and count on the first.
    fn squares_of_part(&self, part: Part, device: &Device) -> Tensor<1> {
        let counts = |index: &usize| {
            self.has(*index) && (part.rank == 0 || self.layout.parameters[*index].is_shardable())
        };
        let indices = (0..self.values.len()).map(|index| Some(index).filter(counts));
        if let Some(Deferred { kernels, scale, .. }) = &self.deferred {
            let own = indices.map(|index| self.values[index?].clone());
            return kernels.sums_of_squares(own.collect(), *scale, device);
        }
        let sum = |index: Option<usize>| squares_in_chunks(self.at(index?)?, device).reduce(Tensor::add);
        Tensor::cat(
            indices.map(|index| sum(index).unwrap_or_else(|| Tensor::zeros([1], device))).collect(),
            0,
        )
    }
}
