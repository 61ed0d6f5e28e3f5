//! Collectives over `f32` buffers.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Call, Collective, Group, chunk};
use crate::{Result, transport::Outgoing};

/// While a rank receives at most this many values, summing them all is cheaper than a second round.
const ONE_ROUND_VALUES: usize = 8192;

/// Sums are formed in blocks of this many values, which stay in the first-level cache.
const BLOCK: usize = 1024;

impl Group {
    /// Replaces `values` by their sum over all ranks, formed as `(rank 0 + rank 1) + rank 2 + …`.
    pub fn all_reduce(&mut self, values: &mut [f32]) -> Result<()> {
        let call = Collective::AllReduce.call(values.len());
        if !self.has_tensors_in_rounds() {
            return self.in_bulk(call, |bulk, timeout| bulk.sum(vec![(None, values)], timeout));
        }
        if values.len() <= self.values_per_round().min(ONE_ROUND_VALUES / self.world_size()) {
            self.round(call, Outgoing::ToAll(cast_slice(values)))?;
            self.sum_received(values);
            return Ok(());
        }
        // Each chunk is shared as soon as it is summed, while it is still in the cache.
        (0..self.rounds(call)).try_for_each(|index| {
            self.reduce_chunk(call, values, index)?;
            self.gather_chunk(call, values, index)
        })
    }

    /// Like [`all_reduce`](Self::all_reduce), but each rank gets only its own [`shard`](Self::shard) of the
    /// sum, whose range is returned. The rest of `values` is left as it was.
    pub fn reduce_scatter(&mut self, values: &mut [f32]) -> Result<Range<usize>> {
        let call = Collective::ReduceScatter.call(values.len());
        if self.has_tensors_in_rounds() {
            (0..self.rounds(call)).try_for_each(|index| self.reduce_chunk(call, values, index))?;
        } else {
            let shards = self.shards(values).map(|(owner, shard)| (Some(owner), shard)).collect();
            self.in_bulk(call, |bulk, timeout| bulk.sum(shards, timeout))?;
        }
        Ok(self.shard(call.len))
    }

    /// Fills `values` with every rank's own [`shard`](Self::shard) of it.
    pub fn all_gather(&mut self, values: &mut [f32]) -> Result<()> {
        let call = Collective::AllGather.call(values.len());
        if !self.has_tensors_in_rounds() {
            let shards = self.shards(values).map(|(root, shard)| (root, cast_slice_mut(shard))).collect();
            return self.in_bulk(call, |bulk, timeout| bulk.share(shards, timeout));
        }
        (0..self.rounds(call)).try_for_each(|index| self.gather_chunk(call, values, index))
    }

    /// This rank's part of a buffer of `len` values. Shards follow each other in rank order, and the first
    /// `len % size` of them are one value longer than the others.
    pub fn shard(&self, len: usize) -> Range<usize> {
        shard(len, self.rank, self.world_size())
    }

    fn shards<'a>(
        &self,
        mut values: &'a mut [f32],
    ) -> impl Iterator<Item = (usize, &'a mut [f32])> + use<'a> {
        let (len, size) = (values.len(), self.world_size());
        (0..size).filter_map(move |rank| Some((rank, values.split_off_mut(..shard(len, rank, size).len())?)))
    }

    pub(super) fn values_per_round(&self) -> usize {
        self.transport.capacity() / size_of::<f32>()
    }

    /// At least one, so that empty calls are checked too.
    fn rounds(&self, call: Call) -> usize {
        call.len.div_ceil(self.world_size()).div_ceil(self.values_per_round()).max(1)
    }

    /// For each rank, the part of its shard that travels in round `index`.
    fn chunks(&self, call: Call, index: usize) -> impl Fn(usize) -> Range<usize> + use<> {
        let (size, capacity) = (self.world_size(), self.values_per_round());
        move |rank| chunk(shard(call.len, rank, size), index, capacity)
    }

    fn reduce_chunk(&mut self, call: Call, values: &mut [f32], index: usize) -> Result<()> {
        let chunk_of = self.chunks(call, index);
        self.round(call, Outgoing::ToEach(&|peer| cast_slice(&values[chunk_of(peer)])))?;
        self.sum_received(&mut values[chunk_of(self.rank)]);
        Ok(())
    }

    fn gather_chunk(&mut self, call: Call, values: &mut [f32], index: usize) -> Result<()> {
        let chunk_of = self.chunks(call, index);
        self.round(call, Outgoing::ToAll(cast_slice(&values[chunk_of(self.rank)])))?;
        for peer in self.peers() {
            let chunk = &mut values[chunk_of(peer)];
            chunk.copy_from_slice(&self.received(peer)[..chunk.len()]);
        }
        Ok(())
    }

    pub(super) fn received(&self, peer: usize) -> &[f32] {
        cast_slice(self.transport.payload(peer))
    }

    /// Replaces `own` by the rank-order sum of it and what the peers just sent.
    pub(super) fn sum_received(&self, own: &mut [f32]) {
        let mut block = [0.0; BLOCK];
        for (start, own) in (0..).step_by(BLOCK).zip(own.chunks_mut(BLOCK)) {
            let sum = &mut block[..own.len()];
            let term =
                |rank| if rank == self.rank { &*own } else { &self.received(rank)[start..][..own.len()] };
            sum.copy_from_slice(term(0));
            for rank in 1..self.world_size() {
                sum.iter_mut().zip(term(rank)).for_each(|(sum, term)| *sum += term);
            }
            own.copy_from_slice(sum);
        }
    }
}

fn shard(len: usize, rank: usize, size: usize) -> Range<usize> {
    let start = |rank: usize| rank * (len / size) + rank.min(len % size);
    start(rank)..start(rank + 1)
}
