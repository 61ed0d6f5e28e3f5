//! Collectives over lists of buffers of any lengths, with one list for each rank.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::{Call, Collective, Group};
use crate::{Error, Result, transport::Outgoing};

/// For each rank, what travels in each round.
struct Chunks<'a, T>(Vec<Vec<&'a mut [T]>>);

impl Group {
    /// Gives rank `r` the sum over all ranks of the buffers in `parts[r]`, formed as in
    /// [`all_reduce`](Self::all_reduce). The other ranks' buffers are left as they were.
    pub fn reduce_scatter_parts(&mut self, parts: &mut [Vec<&mut [f32]>]) -> Result<()> {
        let call = self.call_on(Collective::ReduceScatter, parts)?;
        if !self.has_tensors_in_rounds() {
            let buffers = by_rank(parts).map(|(owner, buffer)| (Some(owner), buffer)).collect();
            return self.in_bulk(call, |bulk, timeout| bulk.sum(buffers, timeout));
        }
        let mut chunks = self.split(parts);
        for index in 0..chunks.rounds() {
            self.round(call, Outgoing::ToEach(&|peer| cast_slice(chunks.get(peer, index))))?;
            self.sum_received(chunks.get_mut(self.rank, index));
        }
        Ok(())
    }

    /// Fills the buffers in `parts[r]` with those of rank `r`.
    pub fn all_gather_parts(&mut self, parts: &mut [Vec<&mut [f32]>]) -> Result<()> {
        self.gather_parts(parts)
    }

    /// The same for values of any type.
    #[doc(hidden)]
    pub fn all_gather_byte_parts(&mut self, parts: &mut [Vec<&mut [u8]>]) -> Result<()> {
        self.gather_parts(parts)
    }

    fn gather_parts<T: Pod>(&mut self, parts: &mut [Vec<&mut [T]>]) -> Result<()> {
        let call = self.call_on(Collective::AllGather, parts)?;
        if !self.has_tensors_in_rounds() {
            let buffers = by_rank(parts).map(|(root, buffer)| (root, cast_slice_mut(buffer))).collect();
            return self.in_bulk(call, |bulk, timeout| bulk.share(buffers, timeout));
        }
        let mut chunks = self.split(parts);
        for index in 0..chunks.rounds() {
            self.round(call, Outgoing::ToAll(cast_slice(chunks.get(self.rank, index))))?;
            for peer in self.peers() {
                let chunk = chunks.get_mut(peer, index);
                chunk.copy_from_slice(cast_slice(&self.transport.payload(peer)[..size_of_val(chunk)]));
            }
        }
        Ok(())
    }

    fn call_on<T>(&self, collective: Collective, parts: &[Vec<&mut [T]>]) -> Result<Call> {
        if parts.len() != self.world_size() {
            let problem = format!(
                "{} parts were given for {} ranks: give one for each",
                parts.len(),
                self.world_size()
            );
            return Err(Error::InvalidArgument(problem));
        }
        let lengths =
            parts.iter().enumerate().flat_map(|(rank, part)| part.iter().map(move |it| (rank, it.len())));
        Ok(collective.call_in_parts(lengths))
    }

    fn split<'a, T>(&self, parts: &'a mut [Vec<&mut [T]>]) -> Chunks<'a, T> {
        let capacity = self.transport.capacity() / size_of::<T>();
        let chunks = parts
            .iter_mut()
            .map(|part| part.iter_mut().flat_map(|buffer| buffer.chunks_mut(capacity)).collect());
        Chunks(chunks.collect())
    }
}

fn by_rank<'a, T>(parts: &'a mut [Vec<&mut [T]>]) -> impl Iterator<Item = (usize, &'a mut [T])> {
    let parts = parts.iter_mut().enumerate();
    parts.flat_map(|(rank, part)| part.iter_mut().map(move |buffer| (rank, &mut **buffer)))
}

impl<T> Chunks<'_, T> {
    /// At least one, so that empty calls are checked too.
    fn rounds(&self) -> usize {
        self.0.iter().map(Vec::len).fold(1, usize::max)
    }

    fn get(&self, rank: usize, round: usize) -> &[T] {
        self.0[rank].get(round).map_or(&[], |chunk| chunk)
    }

    fn get_mut(&mut self, rank: usize, round: usize) -> &mut [T] {
        self.0[rank].get_mut(round).map_or(&mut [], |chunk| chunk)
    }
}
