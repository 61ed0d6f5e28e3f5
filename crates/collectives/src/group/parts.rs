//! Collectives over buffers that each belong to one rank, however many and long they are.

use bytemuck::cast_slice;

use super::{Call, Collective, Group};
use crate::{Error, Result, transport::Outgoing};

/// For each rank, what travels in each round.
struct Pieces<'a>(Vec<Vec<&'a mut [f32]>>);

impl Group {
    /// Gives rank `r` the sum over all ranks of the buffers in `parts[r]`, formed as in
    /// [`all_reduce`](Self::all_reduce). The other ranks' buffers are left as they were.
    pub fn reduce_scatter_parts(&mut self, parts: &mut [Vec<&mut [f32]>]) -> Result<()> {
        let (call, mut pieces) = self.cut(Collective::ReduceScatter, parts)?;
        for index in 0..pieces.rounds() {
            self.round(call, Outgoing::ToEach(&|peer| cast_slice(pieces.get(peer, index))))?;
            self.sum_received(pieces.get_mut(self.rank, index));
        }
        Ok(())
    }

    /// Fills the buffers in `parts[r]` with those of rank `r`.
    pub fn all_gather_parts(&mut self, parts: &mut [Vec<&mut [f32]>]) -> Result<()> {
        let (call, mut pieces) = self.cut(Collective::AllGather, parts)?;
        for index in 0..pieces.rounds() {
            self.round(call, Outgoing::ToAll(cast_slice(pieces.get(self.rank, index))))?;
            for peer in self.peers() {
                let piece = pieces.get_mut(peer, index);
                piece.copy_from_slice(&self.received(peer)[..piece.len()]);
            }
        }
        Ok(())
    }

    fn cut<'a>(
        &self,
        collective: Collective,
        parts: &'a mut [Vec<&mut [f32]>],
    ) -> Result<(Call, Pieces<'a>)> {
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
        let pieces = parts
            .iter_mut()
            .map(|part| part.iter_mut().flat_map(|buffer| buffer.chunks_mut(capacity)).collect());
        Ok((call, Pieces(pieces.collect())))
    }
}

impl Pieces<'_> {
    /// At least one, so that empty calls are checked too.
    fn rounds(&self) -> usize {
        self.0.iter().map(Vec::len).fold(1, usize::max)
    }

    fn get(&self, rank: usize, round: usize) -> &[f32] {
        self.0[rank].get(round).map_or(&[], |piece| piece)
    }

    fn get_mut(&mut self, rank: usize, round: usize) -> &mut [f32] {
        self.0[rank].get_mut(round).map_or(&mut [], |piece| piece)
    }
}
