//! Jobs over TCP.
//!
//! Every rank has one connection to a [`Hub`] in rank 0's process. It carries the rounds, in which ranks check their
//! calls and pass host values, and all news of who has failed, left or joined. The hub alone decides those, and tells
//! all ranks in one order, so they never disagree. Tensors go through Gloo, or in a *portable* job in the rounds too, which
//! needs nothing but sockets.

#[cfg(feature = "gloo")]
mod bulk;
mod dial;
mod hub;
mod link;
mod socket;
mod transport;
mod watcher;
mod wire;

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use self::{
    dial::{Dialer, Joined},
    hub::{Hub, HubConfig},
    link::{Link, locked},
    transport::Network,
    watcher::Watcher,
    wire::{Purpose, Welcome},
};
use crate::{
    Cluster, Error, Launcher, Result,
    cluster::{Endpoint, process_var},
    error::Attempt,
    exit::at_exit,
    shape::Shape,
    spawn::{self, Children, EARLY_FAILURE_WAIT},
    transport::{Failure, RankConfig},
};

const HEARTBEAT_VARIABLE: &str = "FULMEN_HEARTBEAT_TIMEOUT";
const DEFAULT_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);

/// With more, a round's messages would have no room.
const MAX_RANKS: usize = 1 << 14;

/// With no `cluster`, all ranks are spawned on this host. Rank 0 decides for all whether the job is portable.
pub(crate) fn connect(config: RankConfig, cluster: Option<&Cluster>, is_portable: bool) -> Result<Network> {
    let RankConfig { rank: slot, shape, timeout, min_ranks } = config;
    if is_portable {
        spawn::require_room(shape.size())?;
    }
    if shape.size().max(slot + 1) > MAX_RANKS {
        return Err(Error::InvalidArgument(format!(
            "cannot be rank {slot} of {shape}: the most is {MAX_RANKS}"
        )));
    }
    let mut endpoint = cluster.map_or(Ok(Endpoint::on_any_local_port()), Cluster::require_endpoint)?;
    let (secret, heartbeat_timeout) = (spawn::enter(config, cluster)?, heartbeat_timeout(timeout)?);
    let hub_config =
        HubConfig { secret: secret.clone(), shape, min_ranks, heartbeat_timeout, is_portable, failure: None };
    let hub = (slot == 0).then(|| Hub::start(&endpoint, hub_config)).transpose()?;
    if let Some(hub) = &hub {
        endpoint = hub.address.into();
    }

    let is_spawned = cluster.is_some_and(|cluster| cluster.launcher() == Launcher::Fulmen);
    let Joined { socket, inbox, welcome } = Dialer {
        endpoint: &endpoint,
        secret: &secret,
        purpose: Purpose::Join { slot, shape, min_ranks, is_spawned },
        timeout,
        taken_patience: min_ranks.map_or(Duration::ZERO, |_| 2 * heartbeat_timeout),
    }
    .join()?;
    let Welcome { view, hub_address, heartbeat_timeout, is_portable } = welcome;
    let endpoint = socket.peer_addr().attempting("connect to rank 0")?.into();
    let link = Arc::new(Link::new(socket, view.generation, hub).attempting("connect to rank 0")?);

    // `process::exit` runs no destructors, and without this the others would take it for a kill.
    let at_end = Arc::downgrade(&link);
    // Windows would end the spawned ranks with this process, before a job in a thread-local has waited for them.
    let end = move |link: &Arc<Link>| if cfg!(windows) { link.close(timeout) } else { link.leave(true) };
    at_exit(move || _ = at_end.upgrade().inspect(end));

    let children = Children::spawn(config, cluster, &secret, Some(endpoint), is_portable)?;
    let ((sender, notices), is_elastic) = (mpsc::channel(), min_ranks.is_some());
    let watcher =
        Watcher { link: link.clone(), inbox, notices: sender, children, slot, is_elastic, heartbeat_timeout };
    let watcher = thread::Builder::new().name("fulmen-watch".to_owned()).spawn(|| watcher.run());
    *locked(&link.watcher) = Some(watcher.attempting("start a thread")?);
    Ok(Network {
        link,
        notices,
        slot,
        is_elastic,
        is_newcomer: view.rank_of(slot).is_none(),
        view,
        hub_address,
        messages: Vec::new(),
        aligned: is_portable.then(|| vec![Vec::new(); shape.size()]),
        left: Vec::new(),
        #[cfg(feature = "gloo")]
        ring: None,
    })
}

/// Tells the other ranks that this process has failed before joining. It tries only briefly, and returns
/// whether rank 0 will print the job's failure.
pub(crate) fn report_early_failure(cluster: &Cluster, cause: &str) -> bool {
    let (Ok(endpoint), secret) = (cluster.require_endpoint(), cluster.secret.clone()) else { return false };
    let failure = Failure::new(0, &format!("before joining the job: {cause}"));
    if cluster.is_first() {
        let (shape, heartbeat_timeout) = (Shape { nodes: 1, per_node: 1 }, DEFAULT_HEARTBEAT_TIMEOUT);
        let config = HubConfig {
            secret,
            shape,
            min_ranks: None,
            heartbeat_timeout,
            is_portable: false,
            failure: Some(failure),
        };
        _ = Hub::start(&endpoint, config).inspect(|_| thread::sleep(EARLY_FAILURE_WAIT));
        false
    } else {
        let (node, local_rank) = (cluster.node_rank(), cluster.local_rank());
        let purpose = Purpose::Report { node, local_rank, cause: failure.cause().to_owned() };
        let (timeout, taken_patience) = (EARLY_FAILURE_WAIT, Duration::ZERO);
        let answer = Dialer { endpoint: &endpoint, secret: &secret, purpose, timeout, taken_patience }.join();
        matches!(answer, Err(Error::RankFailed { .. }))
    }
}

fn heartbeat_timeout(collective_timeout: Duration) -> Result<Duration> {
    let Some(value) = process_var(HEARTBEAT_VARIABLE).filter(|value| !value.is_empty()) else {
        return Ok(DEFAULT_HEARTBEAT_TIMEOUT.min(collective_timeout));
    };
    let seconds = value.trim().parse().ok().filter(|seconds| (0.5..=86400.0).contains(seconds));
    let expected = "a number of seconds from 0.5 to 86400".to_owned();
    seconds.map(Duration::from_secs_f64).ok_or(Error::Variable { name: HEARTBEAT_VARIABLE, value, expected })
}

fn heartbeat_period(timeout: Duration) -> Duration {
    timeout / 10
}

fn cause_of_loss(error: &io::Error) -> String {
    use io::ErrorKind::{ConnectionAborted, ConnectionReset, UnexpectedEof};
    match error.kind() {
        UnexpectedEof | ConnectionReset | ConnectionAborted => {
            "its process was killed or crashed, or its connection closed".to_owned()
        }
        _ => format!("its connection failed: {error}"),
    }
}

fn cause_of_silence(timeout: Duration) -> String {
    format!("it was silent for {timeout:?}, being frozen or cut off")
}
