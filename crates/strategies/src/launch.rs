//! Fits a trainer's options to the job that an outside launcher started.

use std::env;

use fulmen_collectives::Cluster;
use fulmen_core::Error;
use fulmen_core::internal::has_checkpoints;
use fulmen_core::options::{Devices, Options, Resume};

use crate::membership::classify;

/// Fills in the options that were left open, from the launcher's environment variables.
///
/// Under `torchrun`, `mpirun`, `srun` or Kubeflow, `devices = "auto"` and `num_nodes = 1` become the
/// launched job's counts and `strategy = "auto"` becomes `ddp`, unless the strategy is one of a single
/// process. In a SLURM job that has been requeued, a `run_dir` makes `resume` `auto`, unless `resume` names
/// the checkpoint to start from and the folder has none of its own yet.
pub fn adapt_to_launcher(options: &mut Options) -> Result<(), Error> {
    let restarts = env::var("SLURM_RESTART_COUNT").ok().and_then(|count| count.parse::<u64>().ok());
    let is_fresh = options.resume.is_none();
    if restarts > Some(0) && options.run_dir.as_ref().is_some_and(|dir| is_fresh || has_checkpoints(dir)) {
        options.resume = Some(Resume::Auto);
    }
    if ["single", "dp"].contains(&options.strategy.as_str()) {
        return Ok(());
    }
    let Some(cluster) = outside_launcher()? else { return Ok(()) };
    if options.strategy == "auto" && cluster.world_size() > Some(1) {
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

/// Refuses to train alone in one of several launched processes, which would each do all the work.
pub(crate) fn require_no_siblings() -> Result<(), Error> {
    let Some(cluster) = outside_launcher()? else { return Ok(()) };
    match cluster.world_size() {
        Some(size @ 2..) => Err(Error::Config(format!(
            "{} started {size} processes, but devices and num_nodes ask for 1; \
             leave them out, or choose the strategy `single` for separate runs",
            cluster.launcher()
        ))),
        _ => Ok(()),
    }
}

/// A rank that Fulmen spawned must see what its parent saw, so the `FULMEN_` variables are ignored.
fn outside_launcher() -> Result<Option<Cluster>, Error> {
    let lookup = |name: &str| env::var_os(name).filter(|_| !name.starts_with("FULMEN_"));
    Cluster::from_vars(|name| lookup(name).map(|value| value.to_string_lossy().into_owned()))
        .map_err(classify)
}
