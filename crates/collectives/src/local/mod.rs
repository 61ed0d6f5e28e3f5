//! Jobs on one host.
//!
//! Rank 0 makes a [`Segment`] of shared memory and sends it to each rank that connects to its [`Listener`]. Data
//! and failures both travel through the segment. The sockets stay open only so that each process's
//! [`Supervisor`] can see a peer die.

mod orphan;
mod rendezvous;
mod segment;
mod spawn;
mod state;
mod streaming;
mod supervisor;
mod transport;

use std::{
    fs::File,
    io::Read,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

pub(crate) use self::rendezvous::report_early_failure;
use self::{
    rendezvous::Listener, segment::Segment, spawn::Children, supervisor::Supervisor, transport::SharedMemory,
};
use crate::{
    Cluster, Error, Launcher, Result, cluster::Hosts, error::Attempt, exit::at_exit, transport::RankConfig,
};

/// More than any host has devices for, and few enough that a mistyped count cannot exhaust the host.
const MAX_RANKS: usize = 512;

pub(crate) fn connect(config: RankConfig, cluster: Option<&Cluster>, hosts: Hosts) -> Result<SharedMemory> {
    let RankConfig { rank, shape, .. } = config;
    if shape.size() > MAX_RANKS {
        return Err(Error::InvalidArgument(format!(
            "cannot start {shape} on one host: the most is {MAX_RANKS}"
        )));
    }
    let launcher = cluster.map(Cluster::launcher);
    let spawned = launcher == Some(Launcher::Fulmen);
    if spawned {
        accept_invitation()?;
    }
    let secret = cluster.map_or_else(random_secret, |cluster| Ok(cluster.secret.clone()))?;

    let (segment, listener, link) = if rank == 0 {
        let (segment, memory) = Segment::create(rank, shape.size())?;
        (segment, Some(Listener::bind(&secret, shape, hosts, memory)?), None)
    } else {
        let (link, memory) = rendezvous::connect(&secret, config, spawned)?;
        (Segment::map(&memory, rank, shape.size())?, None, Some(link))
    };
    let segment = Arc::new(segment);

    // `process::exit` runs no destructors, and without this mark the peers would take it for a kill.
    let at_end = Arc::downgrade(&segment);
    at_exit(move || _ = at_end.upgrade().inspect(|segment| segment.state().mark_left(rank)));

    let child_ranks = match launcher {
        None => 1..shape.size(),
        Some(launcher) if launcher.starts_nodes() => rank + 1..rank + shape.per_node,
        Some(_) => 0..0,
    };
    let children = Children::spawn(child_ranks, shape, &secret)?;
    let supervisor = Supervisor::start(Arc::clone(&segment), listener, link, children)?;
    Ok(SharedMemory::new(segment, supervisor))
}

fn accept_invitation() -> Result<()> {
    static ACCEPTED: AtomicBool = AtomicBool::new(false);
    if ACCEPTED.swap(true, Ordering::Relaxed) {
        return Err(Error::Start(
            "a spawned rank can join only one job; keep the first `Job` and reuse it".to_owned(),
        ));
    }
    orphan::watch_parent()
}

fn random_secret() -> Result<String> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")
        .and_then(|mut random| random.read_exact(&mut bytes))
        .attempting("read /dev/urandom")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
