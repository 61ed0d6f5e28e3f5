//! Finding out which launcher started this process, and as which rank.

mod endpoint;
mod hosts;
mod launchers;
mod slurm;
mod vars;

use std::{env, fmt};

pub use self::slurm::SlurmJob;
pub(crate) use self::{endpoint::Endpoint, hosts::Hosts, launchers::Invitation};
use crate::{Error, Launcher, Result, shape::Shape};

/// A launcher's description of the job that this process belongs to.
///
/// A launcher that starts one process per node may leave the counts to the program. They are `None` then.
#[derive(Clone)]
#[doc(alias = "ClusterEnvironment")]
pub struct Cluster {
    launcher: Launcher,
    node_rank: usize,
    local_rank: usize,
    nodes: Option<usize>,
    local_size: Option<usize>,
    /// `WORLD_SIZE` in a launch by hand, which may count nodes or processes.
    pub(crate) declared_size: Option<usize>,
    /// Where rank 0 is to listen, if the launcher or the user says so.
    master: Option<Endpoint>,
    has_mpi: bool,
    /// Equal on all ranks of this job, and different in any other that runs at the same time.
    pub(crate) secret: String,
    /// In a spawned rank, the runs of one process that its parent had made before it spawned.
    pub(crate) lone_runs: usize,
}

impl Cluster {
    /// Reads this process's environment. `None` means that no launcher started it.
    ///
    /// # Errors
    ///
    /// A launcher's variable is malformed or missing, or the nodes do not hold equal runs of ranks.
    pub fn detect() -> Result<Option<Self>> {
        Self::from_vars(process_var)
    }

    /// Like [`detect`](Self::detect), with the variables that `lookup` gives.
    ///
    /// ```
    /// use std::collections::HashMap;
    /// use fulmen_collectives::{Cluster, Launcher};
    ///
    /// let vars = HashMap::from([("NODE_RANK", "1"), ("MASTER_ADDR", "localhost"), ("MASTER_PORT", "29500")]);
    /// let cluster = Cluster::from_vars(|name| vars.get(name).map(|value| value.to_string()))?.unwrap();
    /// assert_eq!((cluster.launcher(), cluster.node_rank()), (Launcher::Manual, 1));
    /// # Ok::<(), fulmen_collectives::Error>(())
    /// ```
    pub fn from_vars(lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        launchers::detect(&lookup)
    }

    /// What started this process.
    pub fn launcher(&self) -> Launcher {
        self.launcher
    }

    /// This process's number among all ranks.
    pub fn rank(&self) -> Option<usize> {
        Some(self.node_rank * self.local_size? + self.local_rank)
    }

    /// Whether this process is, or will become, rank 0.
    #[doc(alias = "is_global_zero")]
    pub fn is_first(&self) -> bool {
        self.node_rank() == 0 && self.local_rank() == 0
    }

    /// The number of ranks on all nodes.
    pub fn world_size(&self) -> Option<usize> {
        Some(self.nodes? * self.local_size?)
    }

    /// This process's number on its node.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The number of ranks on each node.
    #[doc(alias = "local_world_size")]
    pub fn local_size(&self) -> Option<usize> {
        self.local_size
    }

    /// The number of this process's node.
    pub fn node_rank(&self) -> usize {
        self.node_rank
    }

    /// The number of nodes.
    pub fn nodes(&self) -> Option<usize> {
        self.nodes
    }

    /// Whether the launcher can start MPI.
    pub(crate) fn has_mpi(&self) -> bool {
        self.has_mpi
    }

    pub(crate) fn is_invited_to_network(&self) -> bool {
        self.launcher == Launcher::Fulmen && self.master.is_some()
    }

    pub(crate) fn require_endpoint(&self) -> Result<Endpoint> {
        self.master.clone().filter(|master| *master.ports.start() > 0).ok_or_else(|| Error::NoTransport {
            reason: format!("{} does not say where rank 0 is to listen", self.launcher),
            fix: "set MASTER_ADDR to its host and MASTER_PORT to a free port above 0, on every rank",
        })
    }

    /// This process's rank in a job of the requested shape, if that is the job that was launched. One that
    /// `may_grow` takes further nodes.
    pub(crate) fn rank_in(&self, requested: Shape, may_grow: bool) -> Result<usize> {
        // One node of several that is told nothing else would train alone.
        let declared = self.declared_size.filter(|&size| requested.nodes == 1 && size > requested.size());
        let least_nodes = declared.map_or(1, |size| size.div_ceil(requested.per_node));
        let least_nodes = if may_grow { least_nodes } else { least_nodes.max(self.node_rank + 1) };
        let launched = Shape {
            nodes: self.nodes.unwrap_or(requested.nodes.max(least_nodes)),
            per_node: self.local_size.unwrap_or(requested.per_node),
        };
        // The ranks of one real node may be grouped into several nodes, as spawned ranks can be.
        let regrouped =
            launched.nodes == 1 && launched.size() == requested.size() && !self.launcher.starts_nodes();
        if launched == requested || regrouped {
            return Ok(self.node_rank * launched.per_node + self.local_rank);
        }
        Err(Error::WorldSize {
            launcher: self.launcher,
            launched: launched.to_string(),
            requested: requested.to_string(),
            fix: self.launcher.advice(requested),
        })
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Without the secret, which must stay out of logs.
        f.debug_struct("Cluster")
            .field("launcher", &self.launcher)
            .field("node_rank", &self.node_rank)
            .field("local_rank", &self.local_rank)
            .field("nodes", &self.nodes)
            .field("local_size", &self.local_size)
            .finish_non_exhaustive()
    }
}

/// Lossy, so that a value that is not Unicode is reported as malformed rather than taken as unset.
pub(crate) fn process_var(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}
