//! Chooses the transport of a job. Every rank must choose the same, each from its own environment.

use crate::{
    Cluster, Error, Launcher, Result,
    cluster::{Hosts, process_var},
    network,
    transport::{GLOO_ADVICE, RankConfig, SingleRank, Transport},
};

const TRANSPORT_VARIABLE: &str = "FULMEN_TRANSPORT";
const HAS_GLOO: bool = cfg!(feature = "gloo");
const MPI_ADVICE: &str =
    "turn on the cargo feature `mpi`, and start the job with `mpirun` or `srun --mpi=pmix`";

type Connected = Result<Box<dyn Transport>>;

/// With `has_interconnect`, no tensor goes through the transport.
pub(crate) fn connect(config: RankConfig, cluster: Option<&Cluster>, has_interconnect: bool) -> Connected {
    if config.shape.size() == 1 && config.rank == 0 && config.min_ranks.is_none() {
        return Ok(Box::new(SingleRank));
    }
    let hosts = cluster.map_or(Hosts::One, |cluster| cluster.hosts(config.shape));
    let refusal = |reason: &str, fix| Err(Error::NoTransport { reason: reason.to_owned(), fix });
    let without_gloo = |reason| refusal(reason, "turn on the cargo feature `gloo`");
    match process_var(TRANSPORT_VARIABLE).as_deref() {
        // The parent has chosen.
        _ if cluster.is_some_and(Cluster::is_invited_to_network) => network(config, cluster, false),
        Some(other @ ("shm" | "tcp" | "mpi")) if config.min_ranks.is_some() => {
            refusal(&format!("min_ranks does not work with {TRANSPORT_VARIABLE}={other}"), "unset that")
        }
        None | Some("" | "auto") => match hosts {
            _ if config.min_ranks.is_some() && HAS_GLOO => network(config, cluster, false),
            _ if config.min_ranks.is_some() => {
                without_gloo("min_ranks needs a transport that outlives a rank")
            }
            Hosts::One => one_host(config, cluster, hosts),
            Hosts::Several if cfg!(feature = "mpi") && cluster.is_some_and(Cluster::has_mpi) => mpi(config),
            _ if HAS_GLOO || has_interconnect => network(config, cluster, false),
            Hosts::Unknown => one_host(config, cluster, hosts),
            Hosts::Several => refusal("the ranks are on several hosts", GLOO_ADVICE),
        },
        Some("gloo") if HAS_GLOO => network(config, cluster, false),
        Some("gloo") => without_gloo("FULMEN_TRANSPORT asks for Gloo"),
        Some("shm") if cfg!(target_os = "linux") => one_host(config, cluster, Hosts::One),
        Some("shm") => refusal("FULMEN_TRANSPORT asks for shared memory, which needs Linux", "unset that"),
        Some("tcp") => network(config, cluster, true),
        Some("mpi") => match cluster.map(Cluster::launcher) {
            Some(Launcher::Mpirun | Launcher::Mpiexec | Launcher::Srun) => mpi(config),
            _ => refusal("FULMEN_TRANSPORT asks for MPI", MPI_ADVICE),
        },
        Some(other) => Err(Error::Variable {
            name: TRANSPORT_VARIABLE,
            value: other.to_owned(),
            expected: "auto, gloo, tcp, shm or mpi".to_owned(),
        }),
    }
}

#[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
fn mpi(config: RankConfig) -> Connected {
    cfg_select! {
        feature = "mpi" => { Ok(Box::new(crate::mpi::Mpi::connect(config)?)) }
        _ => { Err(Error::NoTransport { reason: "this build has no MPI".to_owned(), fix: MPI_ADVICE }) }
    }
}

fn network(config: RankConfig, cluster: Option<&Cluster>, is_portable: bool) -> Connected {
    Ok(Box::new(network::connect(config, cluster, is_portable)?))
}

#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn one_host(config: RankConfig, cluster: Option<&Cluster>, hosts: Hosts) -> Connected {
    cfg_select! {
        target_os = "linux" => { Ok(Box::new(crate::local::connect(config, cluster, hosts)?)) }
        _ => {
            // `mpirun` names no port, so its ranks could not find each other over TCP.
            if cfg!(feature = "mpi") && cluster.is_some_and(Cluster::has_mpi) {
                return mpi(config);
            }
            network(config, cluster, true)
        }
    }
}

/// Whether ranks on one host meet over TCP, and not in shared memory.
pub(crate) fn is_portable() -> bool {
    !cfg!(target_os = "linux") || process_var(TRANSPORT_VARIABLE).is_some_and(|name| name == "tcp")
}
