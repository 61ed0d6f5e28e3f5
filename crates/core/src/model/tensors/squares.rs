//! The sums of squares that a norm is made of, in an order that does not vary.

use burn::tensor::{DType, Device, Tensor};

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
        let has_only_known_types =
            self.layout.parameters.iter().all(|parameter| parameter.dtype != DType::F64);
        if let Some(Deferred { kernels, scale, .. }) = self.deferred.as_ref().filter(|_| has_only_known_types)
        {
            let of_tensor = |value: &Option<Tensor<1>>| match value {
                Some(tensor) => Some(kernels.sum_of_squares(tensor.clone(), *scale)),
                None => self.is_remote.as_ref().map(|_| 0.0),
            };
            let sums = Vec::from_iter(self.values.iter().filter_map(of_tensor));
            return (!sums.is_empty()).then(|| Tensor::from_data(&sums[..], (device, DType::F32)));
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
            let sums =
                Vec::from_iter(own.map(|it| it.map_or(0.0, |tensor| kernels.sum_of_squares(tensor, *scale))));
            return Tensor::from_data(&sums[..], (device, DType::F32));
        }
        let sum = |index: Option<usize>| squares_in_chunks(self.at(index?)?, device).reduce(Tensor::add);
        Tensor::cat(
            indices.map(|index| sum(index).unwrap_or_else(|| Tensor::zeros([1], device))).collect(),
            0,
        )
    }
}
