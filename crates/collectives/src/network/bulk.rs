//! Sends tensors around the ring. The hub connects it, and decides whose fault it is when it breaks.

use std::{
    net::IpAddr,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

use super::{
    link::{Interrupt, locked},
    transport::Network,
    wire::{self, Message, Report},
};
use crate::{
    ring::{Broken, Pairs, Ring, Side},
    transport::{Bulk, Failure, GRACE, Header, Stall, WaitLimit},
};

/// The ranks have just checked that they are in the same call, so these rounds need no name.
const UNCHECKED: Header = [0; 2];

impl Interrupt for Pairs {
    fn interrupt(&self) {
        self.interrupt();
    }

    fn current_wait(&self) -> Option<u64> {
        self.current_wait()
    }
}

impl Bulk for Network {
    fn sum(&mut self, buffers: Vec<(Option<usize>, &mut [f32])>, timeout: Duration) -> Result<(), Stall> {
        self.on_ring(timeout, |ring| ring.sum(buffers))
    }

    fn share(&mut self, buffers: Vec<(usize, &mut [u8])>, timeout: Duration) -> Result<(), Stall> {
        self.on_ring(timeout, |ring| ring.share(buffers))
    }
}

impl Network {
    fn on_ring(
        &mut self,
        timeout: Duration,
        transfer: impl FnOnce(&mut Ring) -> Result<(), Broken>,
    ) -> Result<(), Stall> {
        if self.view.slots.len() == 1 {
            return Ok(());
        }
        let mut ring = self.ring.take().map_or_else(|| self.connect_ring(timeout), Ok)?;
        locked(&self.link.ring).iter_mut().for_each(|(_, limit)| *limit = timeout);
        transfer(&mut ring).map_err(|broken| self.await_verdict(broken))?;
        (self.ring, self.is_newcomer) = (Some(ring), false);
        // Some ranks may have finished before one was lost. This round ends the same way on all survivors.
        if self.is_elastic { self.gather((), timeout).map(drop) } else { Ok(()) }
    }

    /// Gloo's ports take any connection, so they are open only between these two rounds and the neighbours' calls.
    fn connect_ring(&mut self, timeout: Duration) -> Result<Ring, Stall> {
        let hub_addresses = self.gather(self.hub_address, timeout)?;
        let pairs = self.open_pairs(&hub_addresses).map_err(|cause| {
            let fix = "set GLOO_SOCKET_IFNAME to the interface that reaches the other hosts";
            Stall::Failed(Failure::new(self.slot, &format!("Gloo cannot listen ({cause}); {fix}")))
        })?;
        *locked(&self.link.ring) = Some((pairs.clone(), timeout));
        if self.link.failure.get().is_some() || self.link.generation.load(SeqCst) != self.view.generation {
            pairs.interrupt();
        }
        let all = self
            .gather([Side::Previous, Side::Next].map(|side| ByteBuf::from(pairs.address(side))), timeout)?;
        let ([_, previous], [next, _]) =
            (&all[self.neighbour(Side::Previous)], &all[self.neighbour(Side::Next)]);
        Ring::connect(pairs, (self.rank(), all.len()), [previous, next])
            .map_err(|broken| self.await_verdict(broken))
    }

    /// A rank on the hub's host may have connected through loopback. Other hosts reach it where they reach the hub.
    fn open_pairs(&self, hub_addresses: &[IpAddr]) -> Result<Arc<Pairs>, String> {
        let own = self.link.socket.local_addr().map_err(|error| error.to_string())?.ip().to_canonical();
        let reachable = [own].into_iter().chain(hub_addresses.iter().copied()).find(|ip| !ip.is_loopback());
        Pairs::open(reachable.unwrap_or(own)).map(Arc::new)
    }

    fn await_verdict(&mut self, Broken { side, cause }: Broken) -> Stall {
        let (generation, slot) = (self.view.generation, self.view.slots[self.neighbour(side)]);
        // A newcomer that cannot connect must not cost a healthy neighbour its place.
        let blamed = if self.is_newcomer { self.slot } else { slot };
        self.link.send(&Report::Suspect { generation, slot, blamed, cause: cause.clone() }, GRACE);
        match self.next_round(WaitLimit::Within(2 * GRACE)) {
            Ok(_) | Err(Stall::Missing(_)) => {
                let cause = format!("its connection with rank {} failed: {cause}", self.slot);
                Stall::Failed(Failure::new(slot, &cause))
            }
            Err(stall) => stall,
        }
    }

    fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        own: T,
        timeout: Duration,
    ) -> Result<Vec<T>, Stall> {
        let message = Message { header: UNCHECKED, payload: wire::encode(&own).into(), to_each: Vec::new() };
        self.round(message, false, WaitLimit::Within(timeout))?;
        let decode = |(message, &slot): (&Message, _)| {
            wire::decode(&message.payload)
                .map_err(|error| Stall::Failed(Failure::new(slot, &error.to_string())))
        };
        self.messages.iter().zip(&self.view.slots).map(decode).collect()
    }

    fn rank(&self) -> usize {
        self.view.rank_of(self.slot).expect("only a member makes collectives")
    }

    fn neighbour(&self, side: Side) -> usize {
        let ranks = self.view.slots.len();
        (self.rank() + if let Side::Next = side { 1 } else { ranks - 1 }) % ranks
    }
}
