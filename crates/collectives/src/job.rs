//! Starting and ending a job.

use std::{thread, time::Duration};

use crate::{
    Cluster, Error, Group, Launcher, Result,
    cluster::{Hosts, process_var},
    history::history,
    shape::Shape,
    transport::{MPI_ADVICE, RankConfig, SingleRank, Transport},
};

const TRANSPORT_VARIABLE: &str = "FULMEN_TRANSPORT";

/// The job that a program asks for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct JobSpec {
    /// The number of nodes.
    pub nodes: usize,
    /// The number of ranks on each node.
    #[doc(alias = "nproc_per_node")]
    pub processes_per_node: usize,
    /// How long to wait for other ranks: at the start, in a collective and at the end. 30 minutes by default.
    /// Time in which this process is suspended does not count.
    pub timeout: Duration,
    /// Named values that all ranks must agree on, as in [`Group::require_agreement`].
    pub identity: Vec<(String, String)>,
}

impl JobSpec {
    /// A job with the default timeout and nothing to agree on.
    pub fn new(nodes: usize, processes_per_node: usize) -> Self {
        Self { nodes, processes_per_node, timeout: Duration::from_secs(30 * 60), identity: Vec::new() }
    }

    /// Sets the timeout.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets the values that all ranks must agree on.
    #[must_use]
    pub fn identity(self, identity: Vec<(String, String)>) -> Self {
        Self { identity, ..self }
    }

    fn shape(&self) -> Result<Shape> {
        let shape = Shape { nodes: self.nodes, per_node: self.processes_per_node };
        if shape.size() == 0 {
            return Err(Error::InvalidArgument(format!(
                "cannot start {shape}: both counts must be at least 1"
            )));
        }
        if self.timeout.is_zero() {
            return Err(Error::InvalidArgument(
                "a timeout of 0 lets no rank join: use a longer one".to_owned(),
            ));
        }
        Ok(shape)
    }
}

/// This process's membership of a job. It owns the ranks that this process spawned.
///
/// Dropping it is [`close`](Self::close) without the result, and is fine in a thread-local destructor. Dropped
/// by a panic, it aborts the job first.
#[derive(Debug)]
pub struct Job {
    group: Group,
    spawned: bool,
}

impl Job {
    /// Joins the job that a launcher started, or spawns all its other ranks on this host. Returns once all
    /// ranks have called this.
    ///
    /// A spawned rank is this executable, run from the top with the same arguments, no standard input and no
    /// standard output. In a test binary it runs only the calling test. It joins at its first call of `start`,
    /// so a program that spawns should start one job and keep it.
    ///
    /// # Errors
    ///
    /// The launcher started another shape of job, ranks differ in [`JobSpec::identity`], a rank ends or does not
    /// arrive in time, or the ranks are on several hosts and MPI cannot connect them.
    #[doc(alias = "init_process_group")]
    pub fn start(spec: JobSpec) -> Result<Self> {
        let shape = spec.shape()?;
        let cluster = Cluster::detect()?;
        let rank = cluster.as_ref().map_or(Ok(0), |cluster| cluster.rank_in(shape))?;
        let config = RankConfig { rank, shape, timeout: spec.timeout };
        let transport = connect(config, cluster.as_ref());
        let spawned = cluster.is_some_and(|cluster| cluster.launcher() == Launcher::Fulmen);
        if shape.size() > 1 && matches!(transport, Ok(_) | Err(Error::RankFailed { .. })) {
            let mut history = history();
            (history.has_joined, history.has_failed) = (true, transport.is_err());
            history.is_spawned |= spawned;
        }
        let mut job = Self { group: Group::new(rank, shape, spec.timeout, transport?), spawned };
        job.group.handshake(&spec.identity).inspect_err(|error| job.group.abort(&error.to_string()))?;
        Ok(job)
    }

    /// The ranks of this job.
    pub fn group(&mut self) -> &mut Group {
        &mut self.group
    }

    /// Whether another rank's [`start`](Self::start) made this process, rather than the user or a launcher.
    pub fn is_spawned(&self) -> bool {
        self.spawned
    }

    /// Parks this rank, asleep and with no timeout, until rank 0 calls [`Group::broadcast`] as the root, and
    /// returns those bytes. Returns `None` once rank 0 has closed the job or exited; only closing is left then.
    ///
    /// # Errors
    ///
    /// The job has failed, which includes rank 0 being killed; or this is rank 0.
    pub fn wait(&mut self) -> Result<Option<Vec<u8>>> {
        if self.group.rank() == 0 {
            return Err(Error::InvalidArgument(
                "rank 0 cannot wait for itself: it should broadcast".to_owned(),
            ));
        }
        self.group.park()
    }

    /// Leaves the job, and waits for the ranks that this process spawned to exit. They are killed when the
    /// timeout passes, or 3 seconds after the job has failed.
    ///
    /// # Errors
    ///
    /// The job is known to have failed, which includes a spawned rank exiting with another status than 0.
    #[doc(alias = "destroy_process_group")]
    pub fn close(mut self) -> Result<()> {
        self.group.close()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if thread::panicking() {
            self.group.abort("it panicked");
        }
        _ = self.group.close();
    }
}

fn connect(config: RankConfig, cluster: Option<&Cluster>) -> Result<Box<dyn Transport>> {
    if config.shape.size() == 1 {
        return Ok(Box::new(SingleRank));
    }
    match process_var(TRANSPORT_VARIABLE).as_deref() {
        None | Some("" | "auto") => match cluster.map_or(Hosts::One, |cluster| cluster.hosts(config.shape)) {
            Hosts::Several => connect_mpi(config, cluster, "the ranks are on several hosts"),
            hosts => connect_locally(config, cluster, hosts),
        },
        Some("shm") => connect_locally(config, cluster, Hosts::One),
        Some("mpi") => connect_mpi(config, cluster, "FULMEN_TRANSPORT asks for MPI"),
        Some(other) => Err(Error::Variable {
            name: TRANSPORT_VARIABLE,
            value: other.to_owned(),
            expected: "auto, shm or mpi".to_owned(),
        }),
    }
}

#[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
fn connect_mpi(config: RankConfig, cluster: Option<&Cluster>, reason: &str) -> Result<Box<dyn Transport>> {
    #[cfg(feature = "mpi")]
    if cluster.is_some_and(|cluster| matches!(cluster.launcher(), Launcher::Mpirun | Launcher::Srun)) {
        return Ok(Box::new(crate::mpi::Mpi::connect(config)?));
    }
    Err(Error::NoTransport { reason: reason.to_owned(), fix: MPI_ADVICE })
}

#[cfg(target_os = "linux")]
fn connect_locally(
    config: RankConfig,
    cluster: Option<&Cluster>,
    hosts: Hosts,
) -> Result<Box<dyn Transport>> {
    Ok(Box::new(crate::local::connect(config, cluster, hosts)?))
}

#[cfg(not(target_os = "linux"))]
fn connect_locally(config: RankConfig, cluster: Option<&Cluster>, _: Hosts) -> Result<Box<dyn Transport>> {
    connect_mpi(config, cluster, "the shared-memory transport needs Linux")
}
