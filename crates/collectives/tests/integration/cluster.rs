//! Detection from injected environments.

use fulmen_collectives::{Cluster, Launcher, Result, SlurmJob};

use crate::harness::assert_mentions;

const MASTER: &str = "MASTER_ADDR=node0 MASTER_PORT=29500";
const TORCHRUN: &str =
    "RANK=5 LOCAL_RANK=1 WORLD_SIZE=6 LOCAL_WORLD_SIZE=2 GROUP_RANK=2 TORCHELASTIC_RUN_ID=none";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_SIZE=6 \
    OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_NODE_RANK=1";
const MPIEXEC: &str = "PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const TRAIN_JOB: &str =
    "PET_NNODES=3 PET_NPROC_PER_NODE=4 PET_NODE_RANK=2 PET_MASTER_ADDR=node0 PET_MASTER_PORT=29500";
const SBATCH: &str = "SLURM_JOB_ID=42 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=6";
const SRUN: &str = "SLURM_JOB_ID=42 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=6 \
    SLURM_STEP_NUM_NODES=3 SLURM_STEP_TASKS_PER_NODE=2(x3)";

/// Looks a name up in lists of `NAME=value`. The last assignment wins.
fn lookup(lists: &[&str]) -> impl Fn(&str) -> Option<String> {
    |name| {
        let mut assignments = lists.iter().flat_map(|list| list.split_whitespace()).rev();
        assignments.find_map(|assignment| Some(assignment.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }
}

fn detect(lists: &[&str]) -> Result<Option<Cluster>> {
    Cluster::from_vars(lookup(lists))
}

fn found(lists: &[&str]) -> Cluster {
    detect(lists).unwrap().expect("a launcher")
}

#[test]
fn each_launcher_of_ranks_gives_the_whole_place() {
    for (vars, launcher) in [
        (TORCHRUN, Launcher::Torchrun),
        (MPIRUN, Launcher::Mpirun),
        (MPIEXEC, Launcher::Mpiexec),
        (SRUN, Launcher::Srun),
    ] {
        let cluster = found(&[vars, MASTER]);
        assert_eq!(cluster.launcher(), launcher);
        assert_eq!((cluster.rank(), cluster.local_rank(), cluster.node_rank()), (Some(5), 1, 2));
        assert_eq!(
            (cluster.world_size(), cluster.local_size(), cluster.nodes()),
            (Some(6), Some(2), Some(3))
        );
    }
}

#[test]
fn kubeflow_counts_pods_as_nodes() {
    for (vars, local_size) in [
        ("WORLD_SIZE=3", None),
        ("WORLD_SIZE=3 PET_NNODES=3 PET_NPROC_PER_NODE=auto", None),
        ("WORLD_SIZE=12 PET_NNODES=3 PET_NPROC_PER_NODE=4", Some(4)),
        ("WORLD_SIZE=12 PET_NNODES=1:3 PET_NPROC_PER_NODE=4", Some(4)),
    ] {
        let cluster = found(&[MASTER, "RANK=2", vars]);
        assert_eq!(
            (cluster.launcher(), cluster.node_rank(), cluster.nodes()),
            (Launcher::Kubeflow, 2, Some(3))
        );
        assert_eq!((cluster.local_size(), cluster.rank()), (local_size, local_size.map(|size| 2 * size)));
    }
}

#[test]
fn a_train_job_needs_only_its_own_variables() {
    let cluster = found(&[TRAIN_JOB]);
    assert_eq!(
        (cluster.launcher(), cluster.rank(), cluster.world_size()),
        (Launcher::Kubeflow, Some(8), Some(12))
    );
    assert_eq!(found(&[TRAIN_JOB, "PET_NPROC_PER_NODE=auto"]).local_size(), None);
}

#[test]
fn a_process_that_cannot_find_its_job_is_refused() {
    for (vars, words) in [
        (MPIEXEC, "MASTER_ADDR is not set"),
        ("PMI_RANK=1 PMI_SIZE=2", "would train alone"),
        ("PMIX_RANK=0", "would train alone"),
        ("PET_NNODES=2", "PET_NODE_RANK is not set"),
    ] {
        assert_mentions(detect(&[vars]), &[words]);
    }
    for vars in ["PMI_RANK=0 PMI_SIZE=1", "PMI_RANK=0 PMI_SIZE=1 MPI_LOCALRANKID=0", "PET_NNODES=1"] {
        assert!(detect(&[vars]).unwrap().is_none(), "{vars}");
    }
}

#[test]
fn the_innermost_launcher_wins() {
    assert_eq!(found(&[TRAIN_JOB, TORCHRUN, MASTER]).launcher(), Launcher::Torchrun);
    assert_eq!(found(&[SRUN, "PMI_RANK=5 PMI_SIZE=6"]).launcher(), Launcher::Srun);
    assert_eq!(found(&[SRUN, MPIEXEC, MASTER]).launcher(), Launcher::Mpiexec);
    assert_eq!(found(&[SRUN, TORCHRUN, MASTER, "NODE_RANK=2"]).launcher(), Launcher::Torchrun);
    assert_eq!(found(&[SRUN, MPIRUN]).launcher(), Launcher::Mpirun);
    assert_eq!(found(&[SRUN, MASTER, "NODE_RANK=2"]).launcher(), Launcher::Srun);
    assert_eq!(found(&[SRUN, MASTER, "NODE_RANK=2 SLURM_STEP_NUM_TASKS=3"]).launcher(), Launcher::Manual);
}

#[test]
fn shells_and_leftovers_are_no_job() {
    let salloc = "SLURM_STEP_ID=4294967290";
    let pty = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=4000";
    for vars in
        [&[][..], &[SBATCH], &[SBATCH, salloc], &[SBATCH, pty], &[MASTER], &["LOCAL_RANK=0"], &["NODE_RANK="]]
    {
        assert!(detect(vars).unwrap().is_none(), "{vars:?}");
    }
}

#[test]
fn bad_values_are_named() {
    for (base, name, value) in [
        (TORCHRUN, "RANK", "one"),
        (TORCHRUN, "RANK", "6"),
        (TORCHRUN, "WORLD_SIZE", "0"),
        (TORCHRUN, "WORLD_SIZE", "99999999999999999999"),
        (TORCHRUN, "LOCAL_WORLD_SIZE", "0"),
        (TORCHRUN, "LOCAL_WORLD_SIZE", "4"),
        (TORCHRUN, "MASTER_PORT", "70000"),
        (MPIRUN, "OMPI_COMM_WORLD_LOCAL_RANK", "0"),
        (SRUN, "SLURM_PROCID", "-1"),
        (TORCHRUN, "FULMEN_PORT", "any"),
        (TRAIN_JOB, "PET_NODE_RANK", "3"),
        (SRUN, "SLURM_STEP_TASKS_PER_NODE", "4,1(x2)"),
        ("RANK=0 WORLD_SIZE=2", "PET_NPROC_PER_NODE", "many"),
        ("", "PET_RDZV_ENDPOINT", "node0:29400"),
        ("", "NODE_RANK", "first"),
        ("", "FULMEN_INVITATION", "yes"),
    ] {
        assert_mentions(detect(&[MASTER, base, &format!("{name}={value}")]), &[&format!("{name}={value:?}")]);
    }
}

#[test]
fn a_missing_companion_is_named() {
    assert_mentions(detect(&["NODE_RANK=1 MASTER_PORT=29500"]), &["MASTER_ADDR is not set", "NODE_RANK"]);
}

#[test]
fn debug_output_keeps_the_secret() {
    assert!(!format!("{:?}", found(&[SRUN, "FULMEN_JOB_SECRET=hunter2"])).contains("hunter2"));
}

#[test]
fn slurm_jobs_are_named_as_scontrol_names_them() {
    let id = |vars| SlurmJob::from_vars(lookup(&[vars])).map(|job| job.map(|job| job.id().to_owned()));
    assert_eq!(id("").unwrap(), None);
    assert_eq!(id(SBATCH).unwrap().unwrap(), "42");
    assert_eq!(id("SLURM_JOB_ID=45 SLURM_ARRAY_JOB_ID=42 SLURM_ARRAY_TASK_ID=7").unwrap().unwrap(), "42_7");
    assert_mentions(id("SLURM_JOB_ID=--all"), &["SLURM_JOB_ID", "--all"]);
}
