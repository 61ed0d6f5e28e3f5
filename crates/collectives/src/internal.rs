//! What Fulmen's own crates need to know of this process's part in a job. It is no part of the API.

use crate::{
    Cluster, Error, Launcher, Result,
    connect::is_portable,
    history::{History, history},
    network,
};

/// Checks that this process may train without the other ranks.
///
/// A spawned rank repeats its parent's program, so it may make as many such runs as the parent had made when it
/// spawned. One more means that it has read other options, and would train alone while the job waits for it.
pub fn work_alone() -> Result<()> {
    let invited = Cluster::detect().ok().flatten().filter(|cluster| cluster.launcher() == Launcher::Fulmen);
    let mut history = history();
    let refusal = if history.is_spawned && history.has_failed {
        "this rank was spawned for a job that has failed, so it makes no further runs; rank 0 may go on alone"
    } else if !history.has_joined && invited.is_some_and(|cluster| history.lone_runs >= cluster.lone_runs) {
        "this rank was spawned to join a job, but its options ask for one process; all ranks must read the same options"
    } else {
        history.lone_runs += 1;
        return Ok(());
    };
    Err(Error::InvalidArgument(refusal.to_owned()))
}

/// Notes that all ranks have begun another run together, so a spawned one may [`work_alone`] again after it.
pub fn forget_failure() {
    history().has_failed = false;
}

/// Describes the job of several processes that `cluster` belongs to, unless it may be this process alone.
pub fn describe_siblings(cluster: &Cluster) -> Option<String> {
    match (cluster.world_size().or(cluster.declared_size), cluster.nodes(), cluster.node_rank()) {
        (Some(size @ 2..), ..) => Some(format!("{size} processes")),
        (_, Some(nodes @ 2..), _) => Some(format!("{nodes} nodes")),
        (.., node @ 1..) => Some(format!("this process as node {node}")),
        _ => None,
    }
}

/// Tells the other ranks that this process is ending with `cause`, unless they know, so that none waits for it.
/// Returns whether another process will print the job's failure.
pub fn share_failure(cause: &str) -> bool {
    let Ok(Some(cluster)) = Cluster::detect() else { return history().is_spawned };
    let History { has_joined, has_missed_rank_0, .. } = *history();
    if has_joined {
        return !cluster.is_first() && !has_missed_rank_0;
    }
    if is_portable() {
        return network::report_early_failure(&cluster, cause);
    }
    cfg_select! {
        target_os = "linux" => {
            // Which transport the job would have had is not known, so both are tried.
            std::thread::scope(|scope| {
                if cluster.may_span_hosts() {
                    scope.spawn(|| network::report_early_failure(&cluster, cause));
                }
                crate::local::report_early_failure(&cluster, cause)
            })
        }
        _ => { false }
    }
}
