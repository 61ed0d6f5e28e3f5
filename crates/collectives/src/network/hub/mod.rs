//! The thread in rank 0's process that every rank connects to, rank 0 included. It never blocks on a connection, so
//! none can delay another.

mod connection;
mod roster;

use std::{
    collections::{BTreeMap, HashMap},
    io, mem,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use mio::{Events, Interest, Poll, Token, net::TcpListener};

use self::{
    connection::{Connection, Peer},
    roster::{Arrival, Order, Roster},
};
use super::wire::{self, Challenge, GREETING, Hello, Nonce, Notice, Purpose, Reply, Report, Role, Welcome};
use crate::{
    Error, Result,
    cluster::Endpoint,
    error::Attempt,
    exit::await_thread,
    shape::Shape,
    stopwatch::{Stopwatch, TICK},
    transport::{Failure, GRACE},
};

const LISTENER: Token = Token(0);
/// How long a connection may take to prove that it belongs to the job.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// How many connections besides the ranks' may be waiting to do so, before the oldest is dropped.
const MOST_UNKNOWN: usize = 256;

pub(super) struct HubConfig {
    pub(super) secret: String,
    pub(super) shape: Shape,
    pub(super) min_ranks: Option<usize>,
    pub(super) heartbeat_timeout: Duration,
    pub(super) is_portable: bool,
    /// Rank 0 has failed already, and only listens to say so.
    pub(super) failure: Option<Failure>,
}

pub(super) struct Hub {
    /// Where this host reaches it.
    pub(super) address: SocketAddr,
    flags: Arc<Flags>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Flags {
    has_joiners: AtomicBool,
    must_stop: AtomicBool,
}

impl Hub {
    pub(super) fn start(endpoint: &Endpoint, config: HubConfig) -> Result<Self> {
        let mut listener = listen(endpoint)?;
        let mut address = listener.local_addr().attempting("listen for ranks")?;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        #[cfg(unix)]
        allow_files(config.shape.size() + MOST_UNKNOWN);
        let poll = Poll::new().attempting("listen for ranks")?;
        poll.registry()
            .register(&mut listener, LISTENER, Interest::READABLE)
            .attempting("listen for ranks")?;
        let flags = Arc::<Flags>::default();
        let shared = flags.clone();
        let serve = move || Server::new(poll, listener, config).run(&shared);
        let thread = thread::Builder::new().name("fulmen-hub".to_owned()).spawn(serve);
        Ok(Self { address, flags, thread: Some(thread.attempting("start a thread")?) })
    }

    pub(super) fn has_joiners(&self) -> bool {
        self.flags.has_joiners.load(Relaxed)
    }
}

impl Drop for Hub {
    /// Waits briefly until the ranks have read their last notices.
    fn drop(&mut self) {
        self.flags.must_stop.store(true, Relaxed);
        self.thread.take().into_iter().for_each(await_thread);
    }
}

/// The name may be a service's or a gateway's, so only a loopback address is bound as it is.
fn listen(endpoint: &Endpoint) -> Result<TcpListener> {
    let ip = match endpoint.resolve().ok().and_then(|addresses| addresses.first().copied()) {
        Some(ip) if endpoint.is_loopback() => ip,
        Some(ip) if ip.is_ipv6() => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    let mut attempts = endpoint.ports.clone().map(|port| TcpListener::bind((ip, port).into()));
    match attempts.find(|bound| !bound.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse))
    {
        Some(bound) => bound.attempting(&format!("listen at {endpoint}")),
        None => Err(Error::Start(format!(
            "{endpoint} is in use; give each job its own MASTER_PORT, and each node its own rank"
        ))),
    }
}

/// The usual soft limit is 1,024, and 256 on macOS.
#[cfg(unix)]
fn allow_files(connections: usize) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let (Rlimit { current, maximum }, wanted) = (getrlimit(Resource::Nofile), 2 * connections as u64 + 512);
    if current.is_some_and(|current| current < wanted) {
        let current = Some(maximum.map_or(wanted, |maximum| maximum.min(wanted)));
        _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}

struct Server {
    poll: Poll,
    /// It is closed once nobody else may come, so that the program's next job can have the port.
    listener: Option<TcpListener>,
    config: HubConfig,
    roster: Roster,
    /// Oldest first.
    connections: BTreeMap<Token, Connection>,
    by_slot: HashMap<usize, Token>,
    accepted: usize,
    now: Duration,
}

impl Server {
    fn new(poll: Poll, listener: TcpListener, mut config: HubConfig) -> Self {
        let roster = Roster::new(config.shape, config.min_ranks, config.failure.take());
        let (connections, by_slot, now) = Default::default();
        Self { poll, listener: Some(listener), config, roster, connections, by_slot, accepted: 0, now }
    }

    fn run(mut self, flags: &Flags) {
        let (mut events, mut clock) = (Events::with_capacity(1024), Stopwatch::start());
        let (mut ticked_at, mut beat_at) = (Duration::ZERO, Duration::ZERO);
        while self.listener.is_some() || !self.connections.is_empty() {
            // After a signal there are no events.
            _ = self.poll.poll(&mut events, Some(TICK));
            self.now = clock.elapsed();
            for event in &events {
                if event.token() == LISTENER { self.accept() } else { self.serve(event.token()) }
            }
            if self.now >= ticked_at + TICK {
                ticked_at = self.now;
                self.tick();
            }
            if self.now >= beat_at + super::heartbeat_period(self.config.heartbeat_timeout) {
                beat_at = self.now;
                self.roster
                    .orders
                    .push(Order::Send(self.by_slot.keys().copied().collect(), Notice::Heartbeat));
            }
            self.carry_out_orders();
            flags.has_joiners.store(self.roster.ready_joiners().next().is_some(), Relaxed);
            if self.roster.has_ended() || flags.must_stop.load(Relaxed) {
                self.dismiss_all();
            }
        }
    }

    fn accept(&mut self) {
        // A flood must leave time for the ranks. The next tick takes the rest, and tries again after an error.
        for _ in 0..MOST_UNKNOWN / 2 {
            let Some(Ok((mut socket, _))) = self.listener.as_ref().map(TcpListener::accept) else { return };
            self.accepted += 1;
            let (token, interest) = (Token(self.accepted), Interest::READABLE | Interest::WRITABLE);
            let registered = self.poll.registry().register(&mut socket, token, interest);
            let Ok(nonce) = registered.and(socket.set_nodelay(true)).and_then(|()| wire::nonce()) else {
                continue;
            };
            let mut connection = Connection::new(socket, nonce, self.now);
            connection.send(wire::frame(&Challenge { greeting: GREETING, nonce }).into());
            self.connections.insert(token, connection);
            if self.connections.len() > self.by_slot.len().max(self.config.shape.size()) + MOST_UNKNOWN {
                let oldest = self.connections.iter().find(|(_, it)| !matches!(it.peer, Peer::Slot(_)));
                oldest.map(|(&token, _)| token).and_then(|token| self.connections.remove(&token));
            }
        }
    }

    fn serve(&mut self, token: Token) {
        self.connections.get_mut(&token).into_iter().for_each(Connection::flush);
        let error = loop {
            let Some(Connection { socket, inbox, peer, since, .. }) = self.connections.get_mut(&token) else {
                return;
            };
            let heard = match *peer {
                Peer::Unknown(nonce) => inbox
                    .receive(socket, wire::LONGEST_HELLO)
                    .and_then(|hello| self.greet(token, nonce, hello)),
                Peer::Slot(slot) => inbox.receive(socket, wire::LONGEST_REPORT).map(|report| {
                    *since = self.now;
                    self.roster.hear(slot, report, self.now);
                }),
                Peer::Dismissed => inbox.receive::<Report>(socket, wire::LONGEST_REPORT).map(drop),
            };
            // At once, so that no order about a slot reaches the next process that has it.
            self.carry_out_orders();
            match heard {
                Ok(()) => {}
                Err(error) if wire::is_pause(&error) => return,
                Err(error) => break error,
            }
        };
        if let Some(Connection { peer: Peer::Slot(slot), .. }) = self.connections.remove(&token) {
            self.by_slot.remove(&slot);
            self.roster.miss(slot, &super::cause_of_loss(&error), self.now);
            self.carry_out_orders();
        }
    }

    fn greet(&mut self, token: Token, challenge: Nonce, hello: Hello) -> io::Result<()> {
        let HubConfig { ref secret, heartbeat_timeout, is_portable, .. } = self.config;
        if !Role::Rank.has_proved(secret, &challenge, &hello.proof) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let connection = self.connections.get_mut(&token).expect("it has just been read");
        let hub_address = connection.socket.local_addr()?.ip().to_canonical();
        let reply = match hello.purpose {
            Purpose::Join { slot, shape, min_ranks, is_spawned } => {
                match self.roster.arrive(slot, (shape, min_ranks), is_spawned) {
                    Arrival::Accepted(view) => {
                        (connection.peer, connection.since) = (Peer::Slot(slot), self.now);
                        self.by_slot.insert(slot, token);
                        Reply::Welcome(Welcome { view, hub_address, heartbeat_timeout, is_portable })
                    }
                    Arrival::Taken => Reply::Taken,
                    Arrival::Refused(reason) => Reply::Refused(reason),
                    Arrival::Failed(failure) => Reply::Failed(failure),
                }
            }
            Purpose::Report { node, local_rank, cause } => {
                self.roster.fail_early(node, local_rank, &cause).map_or(Reply::Refused(cause), Reply::Failed)
            }
        };
        // Before the last welcome, or a rank that goes on to its next job could connect to this one.
        self.listener.take_if(|_| !self.roster.expects_connections());
        connection.send(wire::frame(&(Role::Hub.prove(secret, &hello.nonce), &reply)).into());
        if !matches!(reply, Reply::Welcome(_)) {
            connection.dismiss(self.now);
        }
        Ok(())
    }

    fn tick(&mut self) {
        self.accept();
        let (timeout, mut silent) = (self.config.heartbeat_timeout, Vec::new());
        self.connections.retain(|_, connection| match connection.peer {
            Peer::Unknown(_) => self.now < connection.since + HELLO_TIMEOUT,
            Peer::Dismissed => self.now < connection.since + GRACE,
            Peer::Slot(slot) => {
                silent.extend((self.now >= connection.since + timeout).then_some(slot));
                true
            }
        });
        // In any other job a suspended rank is only late.
        for slot in silent.into_iter().filter(|&slot| slot > 0 && self.config.min_ranks.is_some()) {
            self.roster.miss(slot, &super::cause_of_silence(timeout), self.now);
            self.roster.orders.push(Order::Disconnect(slot));
        }
        self.roster.tick(self.now);
    }

    fn carry_out_orders(&mut self) {
        for order in mem::take(&mut self.roster.orders) {
            match order {
                Order::Send(slots, notice) => {
                    let frame = Rc::<[u8]>::from(wire::frame(&notice));
                    for token in slots.iter().filter_map(|slot| self.by_slot.get(slot)) {
                        self.connections.get_mut(token).into_iter().for_each(|it| it.send(frame.clone()));
                    }
                }
                Order::Disconnect(slot) => {
                    let token = self.by_slot.remove(&slot);
                    token
                        .and_then(|token| self.connections.get_mut(&token))
                        .into_iter()
                        .for_each(|it| it.dismiss(self.now));
                }
            }
        }
    }

    fn dismiss_all(&mut self) {
        self.listener = None;
        self.connections.retain(|_, connection| !matches!(connection.peer, Peer::Unknown(_)));
        self.roster.orders.extend(self.by_slot.keys().copied().map(Order::Disconnect));
        self.carry_out_orders();
    }
}
