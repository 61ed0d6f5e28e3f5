//! Starting and ending a job.

use std::{thread, time::Duration};

use crate::{
    Cluster, Error, Group, Launcher, Result, connect::connect, history::history, shape::Shape,
    transport::RankConfig,
};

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
    /// Makes the job go on while at least so many ranks live. It is no part of the API.
    #[doc(hidden)]
    pub min_ranks: Option<usize>,
    /// Says that the ranks have another way to pass tensors, so they need no Gloo. It is no part of the API.
    #[doc(hidden)]
    pub has_interconnect: bool,
}

impl JobSpec {
    /// A job with the default timeout and nothing to agree on.
    pub fn new(nodes: usize, processes_per_node: usize) -> Self {
        let timeout = Duration::from_secs(30 * 60);
        Self {
            nodes,
            processes_per_node,
            timeout,
            identity: Vec::new(),
            min_ranks: None,
            has_interconnect: false,
        }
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
    /// arrive in time, or the ranks are on several hosts and this build cannot connect them.
    #[doc(alias = "init_process_group")]
    pub fn start(spec: JobSpec) -> Result<Self> {
        let shape = spec.shape()?;
        let cluster = Cluster::detect()?;
        let rank =
            cluster.as_ref().map_or(Ok(0), |cluster| cluster.rank_in(shape, spec.min_ranks.is_some()))?;
        let config = RankConfig { rank, shape, timeout: spec.timeout, min_ranks: spec.min_ranks };
        let transport = connect(config, cluster.as_ref(), spec.has_interconnect);
        let spawned = cluster.is_some_and(|cluster| cluster.launcher() == Launcher::Fulmen);
        if shape.size() > 1 && matches!(transport, Ok(_) | Err(Error::RankFailed { .. })) {
            let mut history = history();
            (history.has_joined, history.has_failed) = (true, transport.is_err());
            history.is_spawned |= spawned;
        }
        let mut job = Self { group: Group::new(config, transport?), spawned };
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
