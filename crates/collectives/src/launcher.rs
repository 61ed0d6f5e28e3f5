//! The programs that can start the ranks of a job.

use std::fmt;

use crate::shape::Shape;

/// What started this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Launcher {
    /// Another rank's [`Job::start`](crate::Job::start).
    Fulmen,
    /// PyTorch's `torchrun --no-python`.
    Torchrun,
    /// Open MPI's `mpirun`.
    Mpirun,
    /// SLURM's `srun`.
    Srun,
    /// A Kubeflow TrainJob or PyTorchJob, which starts one process per node.
    Kubeflow,
    /// One command per node, each with `NODE_RANK`, `MASTER_ADDR` and `MASTER_PORT`.
    Manual,
    /// The `mpiexec` or `mpirun` of MPICH or Intel MPI.
    Mpiexec,
}

impl Launcher {
    /// Whether it starts only the first rank of each node, which then starts the others.
    pub(crate) fn starts_nodes(self) -> bool {
        matches!(self, Self::Kubeflow | Self::Manual)
    }

    /// How to make it start a job of this shape.
    pub(crate) fn advice(self, shape: Shape) -> String {
        let Shape { nodes, per_node } = shape;
        match self {
            Self::Fulmen => "make every run of the program ask for the same job".to_owned(),
            Self::Torchrun => format!("use `torchrun --nnodes {nodes} --nproc-per-node {per_node}`"),
            Self::Mpirun => format!("use `mpirun -n {} --map-by ppr:{per_node}:node`", shape.size()),
            Self::Mpiexec => format!("use `mpiexec -n {} -ppn {per_node}`", shape.size()),
            Self::Srun => format!("use `srun --nodes {nodes} --ntasks-per-node {per_node}`"),
            Self::Kubeflow => {
                format!("give the job {nodes} pod(s) in all, and {per_node} process(es) per node")
            }
            Self::Manual => format!("keep NODE_RANK below {nodes}, and any WORLD_SIZE at {}", shape.size()),
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fulmen => "the parent rank",
            Self::Torchrun => "torchrun",
            Self::Mpirun => "mpirun",
            Self::Mpiexec => "mpiexec",
            Self::Srun => "srun",
            Self::Kubeflow => "Kubeflow",
            Self::Manual => "a manual launch",
        })
    }
}
