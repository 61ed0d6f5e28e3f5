//! Collectives over lists of buffers of any lengths, with one list for each rank.

use bytemuck::cast_slice;

use super::{Call, Collective, Group};
use crate::{Error, Result, transport::Outgoing};

/// For each rank, what travels in each round.
struct Chunks<'a>(Vec<Vec<&'a mut [f32]>>);

impl Group {
    /// Gives rank `r` the sum over all ranks of the buffers in `parts[r]`, formed as in
    /// [`all_reduce`](Self::all_reduce). The other ranks' buffers are left as they were.
    pub fn reduce_scatter_parts(&mut self, parts: &mut [Vec<&mut [f32]>]) -> Result<()> {
        let (call, mut chunks) = self.split(Collective::ReduceScatter, parts)?;
        for index in 0..chunks.rounds() {
            self.round(call, Outgoing::ToEach(&|peer| cast_slice(chunks.get(peer, index))))?;
            self.sum_received(chunks.get_mut(self.rank, index));
        }
        Ok(())
    }

    /// Fills the buffers in `parts[r]` with those of rank `r`.
    pub fn all_gather_parts(&mut self, parts: &mut [Vec<&mut [f32]>]) -> Result<()> {
        let (call, mut chunks) = self.split(Collective::AllGather, parts)?;
        for index in 0..chunks.rounds() {
            self.round(call, Outgoing::ToAll(cast_slice(chunks.get(self.rank, index))))?;
            for peer in self.peers() {
                let chunk = chunks.get_mut(peer, index);
                chunk.copy_from_slice(&self.received(peer)[..chunk.len()]);
            }
        }
        Ok(())
    }

    fn split<'a>(
        &self,
        collective: Collective,
        parts: &'a mut [Vec<&mut [f32]>],
    ) -> Result<(Call, Chunks<'a>)> {
        if parts.len() != self.world_size() {
            let problem = format!(
                "{} parts were given for {} ranks: give one for each",
                parts.len(),
                self.world_size()
            );
            return Err(Error::InvalidArgument(problem));
        }
        let call = collective.call(parts.iter().flatten().map(|buffer| buffer.len()).sum());
        let capacity = self.values_per_round();
        let chunks = parts
            .iter_mut()
            .map(|part| part.iter_mut().flat_map(|buffer| buffer.chunks_mut(capacity)).collect());
        Ok((call, Chunks(chunks.collect())))
    }
}

impl Chunks<'_> {
    /// At least one, so that empty calls are checked too.
    fn rounds(&self) -> usize {
        self.0.iter().map(Vec::len).fold(1, usize::max)
    }

    fn get(&self, rank: usize, round: usize) -> &[f32] {
        self.0[rank].get(round).map_or(&[], |chunk| chunk)
    }

    fn get_mut(&mut self, rank: usize, round: usize) -> &mut [f32] {
        self.0[rank].get_mut(round).map_or(&mut [], |chunk| chunk)
    }
}
