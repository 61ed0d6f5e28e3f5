//! The variables of each launcher.

use serde::{Deserialize, Serialize};

use super::{Cluster, Endpoint, endpoint::first_host, vars::Vars};
use crate::{Launcher, Result, parent::parent_id, shape::Shape};

const MASTER: [&str; 2] = ["MASTER_ADDR", "MASTER_PORT"];
const UNKNOWN_LAUNCHER: &str = "the variables of a launcher that Fulmen knows, since this process would train alone; \
                                start one process on each node, with NODE_RANK, MASTER_ADDR and MASTER_PORT";

type Detector = fn(Vars<'_>) -> Result<Option<Cluster>>;

/// Innermost first, since launchers nest: `srun` runs `torchrun`, and a pod runs `mpirun`.
const DETECTORS: [(&str, Detector); 12] = [
    (Invitation::VARIABLE, spawned),
    ("LOCAL_RANK", torchrun),
    ("OMPI_COMM_WORLD_RANK", mpirun),
    ("MPI_LOCALRANKID", mpiexec),
    ("NODE_RANK", manual),
    ("SLURM_STEP_ID", srun),
    ("RANK", kubeflow),
    ("PET_NODE_RANK", train_job),
    ("PET_RDZV_ENDPOINT", elastic_kubeflow),
    ("PET_NNODES", pod_without_a_rank),
    ("PMI_RANK", unknown_pmi),
    ("PMIX_RANK", unknown_pmix),
];

pub(super) fn detect(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Option<Cluster>> {
    for (marker, detector) in DETECTORS {
        let Some(vars) = Vars::marked(lookup, marker) else { continue };
        if let Some(mut cluster) = detector(vars)? {
            if cluster.launcher != Launcher::Fulmen {
                cluster.secret += &vars.joined(&["FULMEN_JOB_SECRET"]);
                if let Some(master) = cluster.master.as_mut().filter(|_| vars.has("FULMEN_PORT")) {
                    master.ports = port(vars, "FULMEN_PORT").map(|port| port..=port)?;
                }
            }
            return Ok(Some(cluster));
        }
        if marker == Invitation::VARIABLE {
            // This is a rank's subprocess, so any other launcher's variables are only inherited too.
            break;
        }
    }
    Ok(None)
}

/// What a rank tells the ranks that it spawns.
#[derive(Serialize, Deserialize)]
pub(crate) struct Invitation {
    /// The variable is inherited by all descendants, but is meant only for this process's own children.
    pub(crate) parent: u32,
    pub(crate) rank: usize,
    pub(crate) shape: Shape,
    pub(crate) secret: String,
    #[serde(default)]
    pub(crate) lone_runs: usize,
    #[serde(default)]
    pub(crate) endpoint: Option<Endpoint>,
}

impl Invitation {
    pub(crate) const VARIABLE: &str = "FULMEN_INVITATION";

    fn is_for_this_process(&self) -> bool {
        parent_id() == Some(self.parent)
    }
}

fn spawned(vars: Vars<'_>) -> Result<Option<Cluster>> {
    let invitation = serde_json::from_str::<Invitation>(&vars.text(Invitation::VARIABLE)?)
        .ok()
        .filter(|invitation| invitation.shape.size() > 0)
        .filter(|invitation| invitation.rank < invitation.shape.size() || invitation.endpoint.is_some())
        .ok_or_else(|| vars.invalid(Invitation::VARIABLE, "only what Fulmen itself sets; unset it"))?;
    let ours = invitation.is_for_this_process();
    let Invitation { rank, shape, secret, lone_runs, endpoint: master, .. } = invitation;
    Ok(ours.then(|| Cluster { lone_runs, master, ..rank_of(Launcher::Fulmen, rank, shape, secret) }))
}

fn torchrun(vars: Vars<'_>) -> Result<Option<Cluster>> {
    // Shell profiles and other tools set LOCAL_RANK alone.
    if !vars.has("RANK") && !vars.has("WORLD_SIZE") {
        return Ok(None);
    }
    let size = vars.count("WORLD_SIZE")?;
    let per_node =
        vars.number_where("LOCAL_WORLD_SIZE", &equal_nodes(size), |count| size.is_multiple_of(count))?;
    let shape = Shape { nodes: size / per_node, per_node };
    let rank =
        consecutive_rank(vars, "RANK", "LOCAL_RANK", shape, "the same --nproc-per-node on every node")?;
    let secret = format!("{}/{}", port(vars, "MASTER_PORT")?, vars.joined(&["TORCHELASTIC_RUN_ID"]));
    // torchrun's own store has the port itself.
    let master = Some(master(vars, MASTER)?.on_later_ports());
    Ok(Some(Cluster { master, ..rank_of(Launcher::Torchrun, rank, shape, secret) }))
}

/// `OMPI_COMM_WORLD_NODE_RANK` is not the node's number, but the process's number among all jobs on it.
fn mpirun(vars: Vars<'_>) -> Result<Option<Cluster>> {
    let size = vars.count("OMPI_COMM_WORLD_SIZE")?;
    let per_node = vars
        .number_where("OMPI_COMM_WORLD_LOCAL_SIZE", &equal_nodes(size), |count| size.is_multiple_of(count))?;
    let shape = Shape { nodes: size / per_node, per_node };
    let fix = "`--map-by ppr:N:node`";
    let rank = consecutive_rank(vars, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", shape, fix)?;
    let secret = vars.joined(&["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
    let master = MASTER.iter().all(|name| vars.has(name)).then(|| master(vars, MASTER)).transpose()?;
    Ok(Some(Cluster { master, has_mpi: true, ..rank_of(Launcher::Mpirun, rank, shape, secret) }))
}

/// Hydra, the launcher of MPICH and Intel MPI, does not name its job. So only a port tells two jobs apart.
fn mpiexec(vars: Vars<'_>) -> Result<Option<Cluster>> {
    let size = vars.count("PMI_SIZE")?;
    if size == 1 {
        return Ok(None);
    }
    let per_node =
        vars.number_where("MPI_LOCALNRANKS", &equal_nodes(size), |count| size.is_multiple_of(count))?;
    let shape = Shape { nodes: size / per_node, per_node };
    let rank = consecutive_rank(vars, "PMI_RANK", "MPI_LOCALRANKID", shape, "`-ppn N`")?;
    let (master, secret) = (Some(master(vars, MASTER)?), format!("{}/", port(vars, "MASTER_PORT")?));
    Ok(Some(Cluster { master, ..rank_of(Launcher::Mpiexec, rank, shape, secret) }))
}

fn unknown_pmi(vars: Vars<'_>) -> Result<Option<Cluster>> {
    let is_alone = vars.get("PMI_SIZE").is_some_and(|size| size.trim() == "1");
    if is_alone { Ok(None) } else { Err(vars.invalid("PMI_RANK", UNKNOWN_LAUNCHER)) }
}

/// A shell that `srun` has started inherits the variable.
fn unknown_pmix(vars: Vars<'_>) -> Result<Option<Cluster>> {
    if vars.has("SLURM_STEP_ID") { Ok(None) } else { Err(vars.invalid("PMIX_RANK", UNKNOWN_LAUNCHER)) }
}

/// A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but only `srun` makes a step.
fn srun(vars: Vars<'_>) -> Result<Option<Cluster>> {
    /// Step numbers from here on are reserved, for the shell of `salloc` among others.
    const FIRST_RESERVED_STEP: usize = 0xffff_fff0;

    if vars.number("SLURM_STEP_ID")? >= FIRST_RESERVED_STEP {
        return Ok(None);
    }
    let size = vars.count("SLURM_STEP_NUM_TASKS")?;
    if size == 1 && vars.has("SLURM_PTY_PORT") {
        // The shell of `srun --pty`.
        return Ok(None);
    }
    let nodes =
        vars.number_where("SLURM_STEP_NUM_NODES", &equal_nodes(size), |count| size.is_multiple_of(count))?;
    let shape = Shape { nodes, per_node: size / nodes };
    // Equal nodes are written `4` or `4(x2)`, unequal ones `3,1`.
    if vars.get("SLURM_STEP_TASKS_PER_NODE").is_some_and(|counts| counts.contains(',')) {
        return Err(
            vars.invalid("SLURM_STEP_TASKS_PER_NODE", "one count for all nodes; use `--ntasks-per-node`")
        );
    }
    let rank = consecutive_rank(vars, "SLURM_PROCID", "SLURM_LOCALID", shape, "`--distribution=block`")?;
    let secret = vars.joined(&["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_LAUNCHER_PORT"]);
    let has_mpi = ["PMIX_RANK", "PMI_RANK"].iter().any(|name| vars.has(name));
    Ok(Some(Cluster { master: srun_master(vars)?, has_mpi, ..rank_of(Launcher::Srun, rank, shape, secret) }))
}

fn srun_master(vars: Vars<'_>) -> Result<Option<Endpoint>> {
    const LIST: &str = "SLURM_STEP_NODELIST";
    let host = match (vars.get("MASTER_ADDR"), vars.get(LIST)) {
        (Some(host), _) => host,
        (None, Some(list)) => {
            first_host(&list).ok_or_else(|| vars.invalid(LIST, "a list such as `gpu[01-04]`"))?
        }
        (None, None) => return Ok(None),
    };
    if vars.has("MASTER_PORT") {
        return Ok(Some(Endpoint::new(&host, port(vars, "MASTER_PORT")?)));
    }
    // Below the ports that Linux hands out, and apart for the jobs and steps that may share a node.
    let number = vars.number("SLURM_JOB_ID")? * 31 + vars.number("SLURM_STEP_ID")?;
    Ok(Some(Endpoint::new(&host, 15000 + (number % 2500) as u16 * 4).on_later_ports()))
}

/// `RANK` numbers the pods. `WORLD_SIZE` counts them, times `PET_NPROC_PER_NODE` when that is a number.
fn kubeflow(vars: Vars<'_>) -> Result<Option<Cluster>> {
    if !vars.has("WORLD_SIZE") {
        return Ok(None);
    }
    let local_size = processes_per_pod(vars)?;
    // An elastic job gives a range, such as `1:4`.
    let nodes = if vars.get("PET_NNODES").is_some_and(|nodes| !nodes.contains(':')) {
        vars.count("PET_NNODES")?
    } else {
        vars.count("WORLD_SIZE")?.div_ceil(local_size.unwrap_or(1))
    };
    let node = node_of(Launcher::Kubeflow, vars.index("RANK", nodes)?, master(vars, MASTER)?);
    Ok(Some(Cluster { nodes: Some(nodes), local_size, ..node }))
}

/// A TrainJob sets only torchrun's options, as variables.
fn train_job(vars: Vars<'_>) -> Result<Option<Cluster>> {
    let (nodes, master) = (vars.count("PET_NNODES")?, master(vars, ["PET_MASTER_ADDR", "PET_MASTER_PORT"])?);
    let node = node_of(Launcher::Kubeflow, vars.index("PET_NODE_RANK", nodes)?, master);
    Ok(Some(Cluster { nodes: Some(nodes), local_size: processes_per_pod(vars)?, ..node }))
}

fn processes_per_pod(vars: Vars<'_>) -> Result<Option<usize>> {
    match vars.get("PET_NPROC_PER_NODE").as_deref() {
        None | Some("auto" | "cpu" | "gpu") => Ok(None),
        Some(_) => vars.count("PET_NPROC_PER_NODE").map(Some),
    }
}

fn pod_without_a_rank(vars: Vars<'_>) -> Result<Option<Cluster>> {
    let is_alone = vars.count("PET_NNODES").is_ok_and(|nodes| nodes == 1);
    if is_alone { Ok(None) } else { vars.text("PET_NODE_RANK").map(|_| None) }
}

/// The pods of an elastic job get no rank, so without this error each would train alone.
fn elastic_kubeflow(vars: Vars<'_>) -> Result<Option<Cluster>> {
    Err(vars.invalid("PET_RDZV_ENDPOINT", "a rank with it; run an elastic job under `torchrun --no-python`"))
}

fn manual(vars: Vars<'_>) -> Result<Option<Cluster>> {
    // Scripts also export NODE_RANK in each task of a step that starts every rank.
    if vars.has("SLURM_STEP_ID") && vars.get("SLURM_STEP_NUM_TASKS") != vars.get("SLURM_STEP_NUM_NODES") {
        return Ok(None);
    }
    let node = node_of(Launcher::Manual, vars.number("NODE_RANK")?, master(vars, MASTER)?);
    Ok(Some(Cluster { declared_size: vars.count("WORLD_SIZE").ok(), ..node }))
}

fn rank_of(launcher: Launcher, rank: usize, Shape { nodes, per_node }: Shape, secret: String) -> Cluster {
    let (node_rank, local_rank) = (rank / per_node, rank % per_node);
    Cluster {
        launcher,
        node_rank,
        local_rank,
        nodes: Some(nodes),
        local_size: Some(per_node),
        declared_size: None,
        master: None,
        has_mpi: false,
        secret,
        lone_runs: 0,
    }
}

fn node_of(launcher: Launcher, node_rank: usize, master: Endpoint) -> Cluster {
    let first = rank_of(launcher, 0, Shape { nodes: 1, per_node: 1 }, format!("{}/", master.ports.start()));
    Cluster { node_rank, nodes: None, local_size: None, master: Some(master), ..first }
}

fn master(vars: Vars<'_>, [host, port_name]: [&'static str; 2]) -> Result<Endpoint> {
    Ok(Endpoint::new(&vars.text(host)?, port(vars, port_name)?))
}

fn port(vars: Vars<'_>, name: &'static str) -> Result<u16> {
    vars.number_where(name, "a port number", |port| port <= u16::MAX.into()).map(|port| port as u16)
}

fn equal_nodes(size: usize) -> String {
    format!("a divisor of the world size {size}, since all nodes must hold equally many ranks")
}

/// Reads the rank, and checks that the launcher fills one node before the next.
fn consecutive_rank(
    vars: Vars<'_>,
    rank: &'static str,
    local: &'static str,
    shape: Shape,
    fix: &str,
) -> Result<usize> {
    let rank = vars.index(rank, shape.size())?;
    let local_rank = rank % shape.per_node;
    let expected =
        format!("{local_rank} for rank {rank}, since a node's ranks must be consecutive; use {fix}");
    vars.number_where(local, &expected, |found| found == local_rank)?;
    Ok(rank)
}
