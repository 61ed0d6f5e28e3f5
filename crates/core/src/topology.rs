//! How a job's devices are grouped into processes, and where one process or device is in the job.

/// How a job's devices are grouped into processes. `batch_size` counts per process, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "DeviceMesh")]
pub struct Topology {
    /// Nodes in the job.
    pub nodes: usize,
    /// Processes on each node.
    pub processes_per_node: usize,
    /// Devices that each process drives.
    pub devices_per_process: usize,
    /// What each device holds.
    pub division: Division,
    /// Whether each device takes a whole `batch_size`, and not a share of its process's.
    pub has_a_batch_per_device: bool,
}

/// How the model and its optimizer state are divided among the devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("parallelism", "ShardingStrategy"))]
pub enum Division {
    /// Each device has a replica of the model, and each process all of the optimizer state.
    Replicas,
    /// The same, but each process has only its share of the optimizer state and of the summed gradients.
    /// A process has one device.
    Shards,
    /// Each process has one replica, whose [stages](crate::pipeline) are spread over its devices.
    Stages,
}

impl Topology {
    /// A topology of `nodes × processes_per_node × devices_per_process` replicas.
    pub fn new(nodes: usize, processes_per_node: usize, devices_per_process: usize) -> Self {
        Self {
            nodes,
            processes_per_node,
            devices_per_process,
            division: Division::Replicas,
            has_a_batch_per_device: false,
        }
    }

    /// The same devices, divided another way.
    #[must_use]
    pub fn divided_into(self, division: Division) -> Self {
        Self { division, ..self }
    }

    /// The same devices, each of which takes a whole `batch_size`.
    #[must_use]
    pub fn with_a_batch_per_device(self) -> Self {
        Self { has_a_batch_per_device: true, ..self }
    }

    /// How many batches of `batch_size` the job takes at once.
    pub(crate) fn batches(&self) -> usize {
        self.world_size() * if self.has_a_batch_per_device { self.devices_per_process } else { 1 }
    }

    /// Processes in the job.
    pub fn world_size(&self) -> usize {
        self.nodes * self.processes_per_node
    }
}

/// One process's place in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("rank", "local_rank"))]
pub struct Place {
    /// Its rank in the job.
    pub rank: usize,
    /// Its rank on its node.
    pub local_rank: usize,
    /// The job's processes that share this one's cores, itself included.
    pub processes_on_host: usize,
}

impl Place {
    /// The place of `rank`.
    pub fn new(rank: usize, local_rank: usize, processes_on_host: usize) -> Self {
        Self { rank, local_rank, processes_on_host }
    }
}

impl Default for Place {
    fn default() -> Self {
        Self::new(0, 0, 1)
    }
}

/// Which device to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "device_index")]
pub struct Seat {
    /// The device's index in the inventory.
    pub index: usize,
    /// How many devices the job uses on this machine, over all of its processes.
    pub among: usize,
    /// How many of those are this process's.
    pub in_process: usize,
}
