//! Which elements of each weight a rank holds, when the weights are sharded.

use std::ops::Range;

use burn::tensor::Tensor;

use super::Parameter;

/// One rank's part of every flattened weight. The parts follow each other in rank order, and their lengths differ
/// by at most one, longest first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    /// Whose it is.
    pub rank: usize,
    /// The number of parts.
    pub ranks: usize,
}

impl Part {
    /// It is empty if earlier ranks take all of so few `elements`.
    pub fn range(self, elements: usize) -> Range<usize> {
        let start = |rank: usize| rank * (elements / self.ranks) + rank.min(elements % self.ranks);
        start(self.rank)..start(self.rank + 1)
    }

    pub(crate) fn range_of(self, parameter: &Parameter) -> Range<usize> {
        if parameter.is_shardable() { self.range(parameter.elements()) } else { 0..parameter.elements() }
    }

    /// A copy, since a slice would keep the storage of the `whole`.
    pub(crate) fn of(self, whole: Tensor<1>) -> Option<Tensor<1>> {
        let (range, device, dtype) = (self.range(whole.dims()[0]), whole.device(), whole.dtype());
        (!range.is_empty()).then(|| Tensor::from_data(whole.slice(range).into_data(), (&device, dtype)))
    }
}
