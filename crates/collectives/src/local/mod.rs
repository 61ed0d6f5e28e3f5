//! Jobs on one host.
//!
//! Rank 0 makes a [`Segment`] of shared memory and sends it to each rank that connects to its [`Listener`]. Data
//! and failures both travel through the segment. The sockets stay open only so that each process's
//! [`Supervisor`] can see a peer die.

mod rendezvous;
mod segment;
mod state;
mod streaming;
mod supervisor;
mod transport;

use std::sync::Arc;

pub(crate) use self::rendezvous::report_early_failure;
use self::{rendezvous::Listener, segment::Segment, supervisor::Supervisor, transport::SharedMemory};
use crate::{
    Cluster, Launcher, Result,
    cluster::Hosts,
    exit::at_exit,
    spawn::{self, Children},
    transport::RankConfig,
};

pub(crate) fn connect(config: RankConfig, cluster: Option<&Cluster>, hosts: Hosts) -> Result<SharedMemory> {
    let RankConfig { rank, shape, .. } = config;
    spawn::require_room(shape.size())?;
    let spawned = cluster.is_some_and(|cluster| cluster.launcher() == Launcher::Fulmen);
    let secret = spawn::enter(config, cluster)?;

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

    let children = Children::spawn(config, cluster, &secret, None, false)?;
    let supervisor = Supervisor::start(Arc::clone(&segment), listener, link, children)?;
    Ok(SharedMemory::new(segment, supervisor))
}
