//! Fits a trainer's options to the job that an outside launcher started.

use std::env;
use std::path::Path;

use fulmen_collectives::internal::describe_siblings;
use fulmen_collectives::{Cluster, Launcher};
use fulmen_core::Error;
use fulmen_core::checkpoint::{BEST, LAST};
use fulmen_core::internal::{has_checkpoints, run_around};
use fulmen_core::options::{Devices, Options, Resume};

use crate::membership::classify;

/// Fills in the options that were left open, from the launcher's environment variables.
///
/// Under `torchrun`, `mpirun`, `srun` or Kubeflow, `devices = "auto"` and `num_nodes = 1` become the
/// launched job's counts and `strategy = "auto"` becomes `ddp`, unless the strategy is one of a single
/// process. In a job that may be started again, a `run_dir` makes `resume` `auto`.
pub fn adapt_to_launcher(options: &mut Options) -> Result<(), Error> {
    adapt_to_restarts(options)?;
    if ["single", "dp"].contains(&options.strategy.as_str()) {
        return Ok(());
    }
    let Some(cluster) = outside_launcher()? else { return Ok(()) };
    // `ddp` refuses to train alone. With several nodes, `auto` means that anyway.
    let may_be_alone =
        options.num_nodes == 1 && cluster.nodes().is_none() && describe_siblings(&cluster).is_some();
    if options.strategy == "auto" && (cluster.world_size() > Some(1) || may_be_alone) {
        "ddp".clone_into(&mut options.strategy);
    }
    let is_one_process_a_node =
        options.strategy == "ddp2" || (options.strategy == "pipeline" && options.pipeline_devices.is_none());
    if options.num_nodes == 1 {
        options.num_nodes =
            cluster.world_size().filter(|_| is_one_process_a_node).or(cluster.nodes()).unwrap_or(1);
    }
    if let (Devices::Auto, Some(processes), false) =
        (&options.devices, cluster.world_size(), is_one_process_a_node)
    {
        let per_node = processes.div_ceil(options.num_nodes.max(1));
        options.devices = Devices::Count(per_node.saturating_mul(options.pipeline_devices.unwrap_or(1)));
    }
    Ok(())
}

/// A `resume` that names a checkpoint holds until the job has been restarted with one of its own.
fn adapt_to_restarts(options: &mut Options) -> Result<(), Error> {
    let is_above_0 =
        |name| env::var(name).is_ok_and(|count| count.parse::<u64>().is_ok_and(|count| count > 0));
    let has_restarted = ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"].into_iter().any(is_above_0);
    // torchrun counts only the restarts that this node has caused.
    let may_restart = is_above_0("TORCHELASTIC_MAX_RESTARTS") || options.min_ranks.is_some();
    let resumes = match (&options.run_dir, &options.resume) {
        (Some(_), None) => has_restarted || may_restart,
        (Some(dir), Some(Resume::From(path))) => {
            (has_restarted || (may_restart && !is_of_run(path, dir))) && has_checkpoints(dir)?
        }
        _ => false,
    };
    if resumes {
        options.resume = Some(Resume::Auto);
    }
    Ok(())
}

/// To name one of the run's own checkpoints is to go back to it on purpose.
fn is_of_run(checkpoint: &Path, run: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    checkpoint == BEST
        || checkpoint == LAST
        || run_around(checkpoint).is_some_and(|own| real(&own) == real(run))
}

/// Says which launcher has started what, if this process is one of several.
pub fn siblings() -> Result<Option<String>, Error> {
    let describe =
        |cluster: Cluster| Some(format!("{} started {}", cluster.launcher(), describe_siblings(&cluster)?));
    Ok(outside_launcher()?.and_then(describe))
}

/// The ranks on this node, where `srun --gpus-per-task` or a script may have shown each only its own devices.
pub fn ranks_with_own_devices() -> Option<usize> {
    let cluster = outside_launcher().ok()??;
    let may_be_bound = match cluster.launcher() {
        Launcher::Srun => true,
        Launcher::Kubeflow | Launcher::Manual => false,
        _ => env::var_os("CUDA_VISIBLE_DEVICES").is_some(),
    };
    cluster.local_size().filter(|_| may_be_bound)
}

/// Refuses to train alone in one of several launched processes, which would each do all the work.
pub(crate) fn require_no_siblings() -> Result<(), Error> {
    siblings()?.map_or(Ok(()), |siblings| {
        Err(Error::Config(format!(
            "{siblings}, but devices and num_nodes ask for 1; \
             make them match, or choose the strategy `single` for separate runs"
        )))
    })
}

/// A rank that Fulmen spawned must see what its parent saw, so the `FULMEN_` variables are ignored.
fn outside_launcher() -> Result<Option<Cluster>, Error> {
    let lookup = |name: &str| env::var_os(name).filter(|_| !name.starts_with("FULMEN_"));
    Cluster::from_vars(|name| lookup(name).map(|value| value.to_string_lossy().into_owned()))
        .map_err(classify)
}
