//! What carries a job's messages. Each method is the [`Strategy`](crate::Strategy)'s of the same name.

use anyhow::Result;
use burn::tensor::Tensor;

use crate::error::{Error, guard};

/// Sums and gathers of tensors over the ranks, with one list of tensors from each.
#[allow(missing_docs, reason = "`Strategy` describes them")]
pub trait TensorCollectives {
    fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()>;
    fn reduce_scatter(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()>;
    fn all_gather_parts(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()>;
}

/// The connection between the processes, which goes through the host.
pub(crate) trait Backend: TensorCollectives + Send + Sync {
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;
    /// The same, on the innermost of the strategies that wrap each other.
    fn all_gather_unwrapped(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;
    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()>;
    fn abort(&self, cause: &str);
    fn disconnect(&self) -> Result<()>;

    /// Whether the strategy wraps another, and so must see each tensor collective even on an interconnect.
    fn is_wrapper(&self) -> bool;
}

pub(crate) fn distributed<T>(call: impl FnOnce() -> Result<T>) -> Result<T, Error> {
    guard(call).map_err(|cause| Error::unwrap_or(cause, Error::Distributed))
}
