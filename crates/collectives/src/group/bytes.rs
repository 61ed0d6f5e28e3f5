//! Collectives over bytes, whose lengths the receivers do not know in advance.

use super::{Call, Collective, Group, chunk};
use crate::{
    Error, Result,
    transport::{Outgoing, Route, Stall, WaitLimit},
};

/// A longer broadcast goes the way of tensors, where they have one of their own.
const LONGEST_IN_ROUNDS: usize = 16 << 10;

impl Group {
    /// Replaces `bytes` by those of rank `root`, whatever their length.
    pub fn broadcast(&mut self, root: usize, bytes: &mut Vec<u8>) -> Result<()> {
        if root >= self.world_size() {
            let last = self.world_size() - 1;
            return Err(Error::InvalidArgument(format!(
                "cannot broadcast from rank {root}: use 0 to {last}"
            )));
        }
        let call = Call::broadcast(root, bytes.len());
        if root != self.rank {
            self.round(call, Outgoing::ToAll(&[]))?;
            return self.receive_broadcast(call, root, bytes);
        }
        if self.takes_in_bulk(call.len) {
            return self.in_bulk(call, |bulk, timeout| bulk.share(vec![(root, bytes)], timeout));
        }
        let capacity = self.transport.capacity();
        (0..bytes.len().div_ceil(capacity).max(1)).try_for_each(|index| {
            self.round(call, Outgoing::ToAll(&bytes[chunk(0..call.len, index, capacity)]))
        })
    }

    /// Gives every rank the bytes of all ranks, in rank order. Their lengths may differ.
    #[doc(alias = "all_gather_object")]
    pub fn all_gather_bytes(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.gather_as(Collective::AllGatherBytes, bytes)
    }

    /// Receives rank 0's next broadcast however late it comes, or `None` if rank 0 leaves instead.
    pub(crate) fn park(&mut self) -> Result<Option<Vec<u8>>> {
        self.usable()?;
        let call = Call::broadcast(0, 0);
        match self.transport.exchange(call.encode(), Outgoing::ToAll(&[]), WaitLimit::Parked) {
            Err(Stall::Left(0)) => Ok(None),
            outcome => {
                self.check_outcome(call, outcome)?;
                let mut bytes = Vec::new();
                self.receive_broadcast(call, 0, &mut bytes)?;
                Ok(Some(bytes))
            }
        }
    }

    pub(super) fn gather_as(&mut self, collective: Collective, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (call, capacity) = (collective.call(own.len()), self.transport.capacity());
        let mut gathered = vec![Vec::new(); self.world_size()];
        for index in 0.. {
            self.round(call, Outgoing::ToAll(&own[chunk(0..own.len(), index, capacity)]))?;
            let mut complete = own.len() <= (index + 1) * capacity;
            for peer in self.peers() {
                complete &= self.append_received(peer, &mut gathered[peer]);
            }
            if complete {
                break;
            }
        }
        gathered[self.rank] = own.to_vec();
        Ok(gathered)
    }

    /// Receives a broadcast whose first round has just completed.
    fn receive_broadcast(&mut self, call: Call, root: usize, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.clear();
        let len = Call::decode(self.transport.header(root)).len;
        if self.takes_in_bulk(len) {
            bytes.resize(len, 0);
            return self.transfer(call, |bulk, timeout| bulk.share(vec![(root, bytes)], timeout));
        }
        while !self.append_received(root, bytes) {
            self.round(call, Outgoing::ToAll(&[]))?;
        }
        Ok(())
    }

    fn takes_in_bulk(&mut self, len: usize) -> bool {
        len > LONGEST_IN_ROUNDS && matches!(self.transport.route(), Route::Bulk(_))
    }

    /// Appends the chunk that `peer` just sent, and says whether its bytes are now complete.
    fn append_received(&self, peer: usize, bytes: &mut Vec<u8>) -> bool {
        let missing = Call::decode(self.transport.header(peer)).len - bytes.len();
        let payload = self.transport.payload(peer);
        bytes.reserve_exact(missing);
        bytes.extend_from_slice(&payload[..missing.min(payload.len())]);
        missing <= payload.len()
    }
}
