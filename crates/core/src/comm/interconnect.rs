//! The contract for tensors that travel from device to device, and not through the host.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use burn::tensor::{Device, Tensor};

use super::{Backend, TensorCollectives};
use crate::error::{Error, guard};
use crate::model::Tensors;
use crate::options::Options;
use crate::{Place, Seat};

/// Collectives over all the devices of a job, which an [`Accelerator`](crate::Accelerator) may offer.
///
/// Every process makes the same calls in the same order, and every list in a call has tensors of the same
/// lengths and types. A tensor keeps its device and its type. A call must end in an error once a peer has
/// failed or died, or after [`Peers::timeout`].
#[doc(alias = "NCCL")]
pub trait Interconnect: Send + Sync {
    /// Replaces each tensor by its sum over the job's devices, with the same bits on all of them. There is
    /// one list for each of [`Peers::seats`].
    fn all_reduce(&self, lists: &mut [Vec<Tensor<1>>]) -> Result<()>;

    /// Replaces rank `root`'s tensors by their sums over the ranks, and empties the other ranks' lists.
    /// Each process must have one device.
    fn reduce(&self, root: usize, tensors: &mut Vec<Tensor<1>>) -> Result<()>;

    /// Replaces each tensor by rank `root`'s. Each process must have one device.
    fn broadcast(&self, root: usize, tensors: &mut Vec<Tensor<1>>) -> Result<()>;
}

/// The devices that an [`Interconnect`] joins, and a way for their processes to talk.
#[derive(Clone)]
#[non_exhaustive]
#[doc(alias = "process_group")]
pub struct Peers {
    /// This process's devices, which are open. Every process has as many.
    pub seats: Vec<Seat>,
    /// This process's place in the job.
    pub place: Place,
    /// Processes in the job.
    pub world_size: usize,
    /// How long a collective may take: the `collective_timeout` option.
    pub timeout: Duration,
    /// There is none in a job of one process.
    pub(super) backend: Option<Arc<dyn Backend>>,
}

impl Peers {
    /// A job of one process with the devices at `indices`, for using an interconnect without a trainer.
    #[doc(hidden)]
    pub fn alone(indices: &[usize]) -> Self {
        Self {
            seats: indices
                .iter()
                .map(|&index| Seat { index, among: indices.len(), in_process: indices.len() })
                .collect(),
            place: Place::default(),
            world_size: 1,
            timeout: Options::default().resolved_collective_timeout(),
            backend: None,
        }
    }

    /// Every process's bytes, in rank order. It goes through the strategy, so it fails as soon as a rank has.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        match &self.backend {
            None => Ok(vec![bytes.to_vec()]),
            // The wrappers are in the middle of a collective, and may hold a lock that their `all_gather` takes.
            Some(backend) if CURRENT.with_borrow(Option::is_some) => backend.all_gather_unwrapped(bytes),
            Some(backend) => backend.all_gather(bytes),
        }
    }
}

/// An interconnect, with this process's devices on it.
pub(super) struct DeviceCollectives {
    pub(super) inner: Box<dyn Interconnect>,
    pub(super) devices: Vec<Device>,
}

thread_local! {
    /// The interconnect of the collective that this thread is making through a wrapping strategy.
    static CURRENT: RefCell<Option<Arc<DeviceCollectives>>> = const { RefCell::new(None) };
}

/// Makes `collective` on the run's interconnect, if it has one and the call came through a wrapping strategy.
/// The innermost strategy tries this before it sends the tensors through the host.
pub fn with_interconnect(
    collective: impl FnOnce(&dyn TensorCollectives) -> Result<()>,
) -> Option<Result<()>> {
    CURRENT.with_borrow(Clone::clone).map(|interconnect| collective(interconnect.as_ref()))
}

impl DeviceCollectives {
    /// Lets [`with_interconnect`] find this one. A wrapper's methods cannot pass it on, having no parameter for it.
    pub(super) fn with_current(self: &Arc<Self>, call: impl FnOnce() -> Result<()>) -> Result<()> {
        let earlier = CURRENT.replace(Some(self.clone()));
        let outcome = guard(call);
        CURRENT.set(earlier);
        outcome
    }

    /// Sums the `present` parameters straight from each device, with no sum within the process first.
    pub(super) fn all_reduce_per_device(&self, mut sums: Vec<Tensors>, present: &[usize]) -> Result<Tensors> {
        sums.resize(self.devices.len(), Tensors::empty(sums[0].layout.clone()));
        let list = |(sum, device): (&mut Tensors, _)| {
            sum.fill_with_zeros(present, |_| device);
            sum.take(present)
        };
        let mut lists: Vec<_> = sums.iter_mut().zip(&self.devices).map(list).collect();
        self.inner.all_reduce(&mut lists)?;
        sums[0].put(present, lists.swap_remove(0));
        Ok(sums.swap_remove(0))
    }
}

impl TensorCollectives for DeviceCollectives {
    /// The tensors are the whole process's, so its other devices add zeros.
    fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        let zeros =
            |device| tensors.iter().map(|it| Tensor::zeros(it.shape(), (device, it.dtype()))).collect();
        let mut lists: Vec<_> = self.devices[1..].iter().map(zeros).collect();
        lists.insert(0, std::mem::take(tensors));
        self.inner.all_reduce(&mut lists)?;
        *tensors = lists.swap_remove(0);
        Ok(())
    }

    fn reduce_scatter(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        parts.iter_mut().enumerate().try_for_each(|(owner, part)| self.inner.reduce(owner, part))
    }

    fn all_gather_parts(&self, parts: &mut [Vec<Tensor<1>>]) -> Result<()> {
        parts.iter_mut().enumerate().try_for_each(|(owner, part)| self.inner.broadcast(owner, part))
    }
}

/// Makes a call of an interconnect, whose error will say that it "cannot `action`".
pub(super) fn guard_interconnect<T>(action: &str, call: impl FnOnce() -> Result<T>) -> Result<T, Error> {
    guard(call).map_err(|cause| {
        Error::unwrap_or(cause, |cause| Error::Distributed(cause.context(format!("cannot {action}"))))
    })
}
