//! Finds the hub, which may not have started yet, and proves to it that this process belongs to the job.

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use super::wire::{self, Challenge, GREETING, Hello, Inbox, Proof, Purpose, Reply, Role, Welcome};
use crate::{Error, Result, cluster::Endpoint, stopwatch::TICK};

/// For connecting, and for each of the hub's two messages.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a listener that rejects the secret is taken for an earlier job that is about to end.
const REJECTION_PATIENCE: Duration = Duration::from_secs(10);
const WARN_AFTER: Duration = Duration::from_secs(30);

pub(super) struct Joined {
    pub(super) socket: TcpStream,
    pub(super) inbox: Inbox,
    pub(super) welcome: Welcome,
}

pub(super) struct Dialer<'a> {
    pub(super) endpoint: &'a Endpoint,
    pub(super) secret: &'a str,
    pub(super) purpose: Purpose,
    pub(super) timeout: Duration,
    /// How long the slot may stay taken, by a process that the hub has yet to give up.
    pub(super) taken_patience: Duration,
}

impl Dialer<'_> {
    pub(super) fn join(&self) -> Result<Joined> {
        let Self { endpoint, timeout, .. } = *self;
        let (mut waited, mut taken, mut rejected) = (Duration::ZERO, Duration::ZERO, Duration::ZERO);
        loop {
            let start = Instant::now();
            let outcome = self.try_all();
            let pause = || {
                thread::sleep((waited / 8).clamp(TICK / 10, 10 * TICK));
                // A longer gap is a suspension.
                start.elapsed().min(2 * STEP_TIMEOUT)
            };
            let cause = match outcome {
                Ok((socket, inbox, Reply::Welcome(welcome))) => return Ok(Joined { socket, inbox, welcome }),
                Ok((.., Reply::Refused(reason))) => return Err(Error::Start(reason)),
                Ok((.., Reply::Failed(failure))) => return Err(failure.into()),
                Ok((.., Reply::Taken)) if taken < self.taken_patience => {
                    taken += pause();
                    continue;
                }
                Ok((.., Reply::Taken)) => {
                    let fix = "give each job its own MASTER_PORT, and each node its own rank";
                    return Err(Error::Start(format!("another process has this rank at {endpoint}; {fix}")));
                }
                Err(cause) => cause,
            };
            let gap = pause();
            let is_rejected = cause.kind() == io::ErrorKind::PermissionDenied && endpoint.ports.len() == 1;
            (waited, rejected) = (waited + gap, if is_rejected { rejected + gap } else { Duration::ZERO });
            if waited >= timeout || rejected >= REJECTION_PATIENCE {
                let fix =
                    "check that it runs, and that all ranks have its address, its port and the same secret";
                return Err(Error::Start(format!("cannot reach rank 0 at {endpoint} ({cause}); {fix}")));
            }
            if waited >= WARN_AFTER && waited - gap < WARN_AFTER {
                tracing::warn!("still waiting for rank 0 at {endpoint} ({cause})");
            }
        }
    }

    fn try_all(&self) -> io::Result<(TcpStream, Inbox, Reply)> {
        let mut error = io::Error::from(io::ErrorKind::ConnectionRefused);
        for ip in self.endpoint.resolve()? {
            for port in self.endpoint.ports.clone() {
                match self.greet((ip, port).into()) {
                    Ok(greeted) => return Ok(greeted),
                    Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {}
                    Err(cause) => error = cause,
                }
            }
        }
        Err(error)
    }

    fn greet(&self, address: SocketAddr) -> io::Result<(TcpStream, Inbox, Reply)> {
        let timeout = STEP_TIMEOUT.min(self.timeout);
        let (mut socket, mut inbox) = (TcpStream::connect_timeout(&address, timeout)?, Inbox::default());
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(timeout))?;
        // With nothing listening, the system may give a socket the very port that it calls.
        if socket.local_addr()? == address {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let challenge = inbox.receive::<Challenge>(&socket, wire::LONGEST_HELLO).ok();
        let challenge = challenge.filter(|challenge| challenge.greeting == GREETING).ok_or_else(|| {
            io::Error::other(format!("what listens on port {} is not this version of Fulmen", address.port()))
        })?;
        let (proof, nonce) = (Role::Rank.prove(self.secret, &challenge.nonce), wire::nonce()?);
        socket.write_all(&wire::frame(&Hello { proof, nonce, purpose: self.purpose.clone() }))?;
        match inbox.receive::<(Proof, Reply)>(&socket, wire::LONGEST_REPORT) {
            Ok((proof, reply)) if Role::Hub.has_proved(self.secret, &nonce, &proof) => {
                Ok((socket, inbox, reply))
            }
            Err(error) if wire::is_pause(&error) || error.kind() == io::ErrorKind::TimedOut => {
                Err(io::ErrorKind::TimedOut.into())
            }
            _ => Err(io::Error::new(io::ErrorKind::PermissionDenied, "the job there has another secret")),
        }
    }
}
