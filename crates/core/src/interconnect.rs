//! The contract for tensors that travel from device to device, and not through the host.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use burn::tensor::Tensor;

use crate::error::{Error, guard};
use crate::options::Options;
use crate::run::Ranks;
use crate::{Place, Seat, Single, Stage, Strategy, Trainer};

/// Collectives over all the devices of a job, which an [`Accelerator`](crate::Accelerator) may offer.
///
/// Every process makes the same calls in the same order, and every list in a call has tensors of the same
/// lengths and types. A tensor keeps its device and its type. A call must end in an error once a peer has
/// failed or died, or after [`Peers::timeout`].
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
pub struct Peers {
    /// This process's devices, which are open. Every process has as many.
    pub seats: Vec<Seat>,
    /// This process's place in the job.
    pub place: Place,
    /// Processes in the job.
    pub world_size: usize,
    /// How long a collective may take: the `collective_timeout` option.
    pub timeout: Duration,
    strategy: Arc<dyn Strategy>,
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
            strategy: Arc::new(Single),
        }
    }

    /// Every process's bytes, in rank order. It goes through the strategy, so it fails as soon as a rank has.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.world_size == 1 { Ok(vec![bytes.to_vec()]) } else { self.strategy.all_gather(bytes) }
    }
}

/// The accelerator's interconnect, if it has one and the run trains on several devices.
pub(crate) fn connect(
    trainer: &Trainer,
    ranks: &Ranks,
    stage: Stage,
) -> Result<Option<Box<dyn Interconnect>>, Error> {
    let (count, place) = (trainer.topology.devices_per_process, ranks.place);
    // The devices of a pipeline hold different parameters, so there is nothing to sum among them.
    if stage != Stage::Fit || ranks.size * count == 1 || trainer.topology.division == crate::Division::Stages
    {
        return Ok(None);
    }
    let peers = Peers {
        seats: trainer.seats(place),
        place,
        world_size: ranks.size,
        timeout: trainer.options.resolved_collective_timeout(),
        strategy: ranks.strategy.clone(),
    };
    attempt("connect the devices", || trainer.accelerator.interconnect(peers))
}

/// Makes a call of an interconnect, whose error will say that it "cannot `action`".
pub(crate) fn attempt<T>(action: &str, call: impl FnOnce() -> Result<T>) -> Result<T, Error> {
    guard(call).map_err(|cause| {
        Error::unwrap_or(cause, |cause| Error::Distributed(cause.context(format!("cannot {action}"))))
    })
}
