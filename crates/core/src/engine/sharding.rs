//! The contract for a strategy under which each rank holds only a [`Part`](crate::model::Part) of every weight.

use burn::tensor::{DType, Device, Tensor};

use crate::Parameter;
use crate::comm::Group;
use crate::error::Result;

/// How weights are grouped into blocks, and how a block travels. Every rank makes the same collectives, and the
/// tensors are flat. A part without elements has no tensor.
pub trait Sharding: Send + Sync {
    /// Groups the indices of `parameters`. Small blocks are joined while they stay within `most_bytes`.
    fn blocks(&self, parameters: &[&Parameter], most_bytes: usize) -> Vec<Vec<usize>>;

    /// Takes each weight's number of elements and this rank's part of it, and gives the whole weights.
    fn gather(
        &self,
        shards: Vec<(usize, Option<Tensor<1>>)>,
        like: (&Device, DType),
        group: &Group,
    ) -> Result<Vec<Tensor<1>>>;

    /// Gives this rank's part of each gradient's sum over the ranks.
    fn reduce_scatter(&self, gradients: Vec<Tensor<1>>, group: &Group) -> Result<Vec<Option<Tensor<1>>>>;

    /// A new one for each run.
    fn prefetcher(&self) -> Box<dyn Prefetcher>;
}

/// Guesses which block a pass will use next.
pub trait Prefetcher: Send {
    /// What follows does not continue what came before.
    fn restart(&mut self);

    /// Notes that the pass has come to `block`.
    fn next_after(&mut self, block: usize) -> Option<usize>;
}
