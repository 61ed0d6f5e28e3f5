//! Jobs on one host.
//!
//! Rank 0 makes a [`Segment`] of shared memory and hands it to each rank that comes to its [`Door`]. Data and
//! failures both travel through the segment. The sockets stay open only so that each process's [`Supervisor`]
//! can see a peer die.

mod board;
mod orphan;
mod rendezvous;
mod segment;
mod spawn;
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

pub(crate) use self::rendezvous::withdraw;
use self::{
    rendezvous::Door, segment::Segment, spawn::Children, supervisor::Supervisor, transport::SharedMemory,
};
use crate::{
    Cluster, Error, Launcher, Result, cluster::Hosts, error::Attempt, exit::at_exit, transport::Seat,
};

/// More than any host has devices for, and few enough that a mistyped count cannot exhaust the host.
const MAX_RANKS: usize = 512;

pub(crate) fn connect(seat: Seat, cluster: Option<&Cluster>, hosts: Hosts) -> Result<SharedMemory> {
    let Seat { rank, shape, .. } = seat;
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

    let (segment, door, link) = if rank == 0 {
        let (segment, memory) = Segment::create(rank, shape.size())?;
        (segment, Some(Door::open(&secret, shape, hosts, memory)?), None)
    } else {
        let (link, memory) = rendezvous::knock(&secret, seat, spawned)?;
        (Segment::map(&memory, rank, shape.size())?, None, Some(link))
    };
    let segment = Arc::new(segment);

    // Tells an exit that skips destructors from a kill.
    let at_end = Arc::downgrade(&segment);
    at_exit(move || _ = at_end.upgrade().inspect(|segment| segment.board().mark_left(rank)));

    let offspring = match launcher {
        None => 1..shape.size(),
        Some(launcher) if launcher.starts_nodes() => rank + 1..rank + shape.per_node,
        Some(_) => 0..0,
    };
    let children = Children::spawn(offspring, shape, &secret)?;
    let supervisor = Supervisor::start(Arc::clone(&segment), door, link, children)?;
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
