//! `dp`, `ddp`, `ddp_spawn` and `ddp2`. They differ only in how devices are grouped into processes.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use burn::tensor::Tensor;
use fulmen_collectives::Group;
use fulmen_core::{Place, Strategy, Topology, Work};

use crate::buckets::Buckets;
use crate::membership::Membership;

/// A replica of the model on each device, each with its slice of the batch.
pub struct DataParallel {
    kind: Kind,
    timeout: Duration,
    /// Present during a run of more than one process.
    link: Mutex<Option<Link>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Dp,
    Ddp,
    DdpSpawn,
    Ddp2,
}

struct Link {
    membership: Membership,
    buckets: Buckets,
}

impl DataParallel {
    /// The names that [`named`](Self::named) knows.
    pub const NAMES: [&str; 4] = ["dp", "ddp", "ddp_spawn", "ddp2"];
    const KINDS: [Kind; 4] = [Kind::Dp, Kind::Ddp, Kind::DdpSpawn, Kind::Ddp2];

    /// One of the four strategies:
    ///
    /// - `dp`: one process, with a thread for each device.
    /// - `ddp`: a process for each device. Every rank runs the whole program.
    /// - `ddp_spawn`: the same, but the code after the last trainer call runs in the caller alone.
    /// - `ddp2`: a process for each node, with a thread for each of its devices.
    pub fn named(name: &str) -> Option<Self> {
        let kind = Self::KINDS[Self::NAMES.iter().position(|known| *known == name)?];
        Some(Self { kind, timeout: Duration::from_secs(30 * 60), link: Mutex::new(None) })
    }

    /// Sets how long a rank waits for the others; the default is 30 minutes. A dead rank is noticed
    /// at once, whatever this is.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    fn link(&self) -> MutexGuard<'_, Option<Link>> {
        self.link.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a collective, or gives `alone` in a job of one process.
    fn collective<T>(
        &self,
        alone: impl FnOnce() -> T,
        call: impl FnOnce(&mut Group, &mut Buckets) -> Result<T>,
    ) -> Result<T> {
        match self.link().as_mut() {
            Some(Link { membership, buckets }) => membership.with_group(|group| call(group, buckets)),
            None => Ok(alone()),
        }
    }
}

impl Strategy for DataParallel {
    fn name(&self) -> &str {
        Self::NAMES[self.kind as usize]
    }

    fn topology(&self, devices: usize, nodes: usize) -> Result<Topology> {
        ensure!(
            self.kind != Kind::Dp || nodes == 1,
            "it runs on one node, but num_nodes = {nodes}; choose `ddp2`"
        );
        Ok(match self.kind {
            Kind::Dp | Kind::Ddp2 => Topology::new(nodes, 1, devices),
            Kind::Ddp | Kind::DdpSpawn => Topology::new(nodes, devices, 1),
        })
    }

    fn connect(&self, topology: &Topology) -> Result<Place> {
        if topology.world_size() == 1 {
            if self.kind != Kind::Dp {
                crate::launch::require_no_siblings()?;
            }
            return Ok(Place::default());
        }
        let (membership, place) = Membership::join(topology, self.timeout)?;
        *self.link() = Some(Link { membership, buckets: Buckets::default() });
        Ok(place)
    }

    fn run_replicas(&self, replicas: &mut [Work<'_>]) {
        let Some((first, others)) = replicas.split_first_mut() else { return };
        thread::scope(|scope| {
            for work in others {
                scope.spawn(work);
            }
            first();
        });
    }

    fn all_reduce(&self, tensors: &mut Vec<Tensor<1>>) -> Result<()> {
        self.collective(|| (), |group, buckets| buckets.all_reduce(group, tensors))
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.collective(|| vec![bytes.to_vec()], |group, _| Ok(group.all_gather_bytes(bytes)?))
    }

    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        self.collective(|| (), |group, _| Ok(group.broadcast(0, bytes)?))
    }

    fn abort(&self, cause: &str) {
        if let Some(link) = self.link().as_ref() {
            link.membership.abort(cause);
        }
    }

    fn disconnect(&self) -> Result<()> {
        let link = self.link().take();
        link.into_iter().for_each(|link| link.membership.leave(self.kind == Kind::DdpSpawn));
        Ok(())
    }
}
