//! The two exchanges of a sharded step: gradients go to their owners, and weights come back from them.

use crate::error::Result;
use crate::optim::Shards;
use crate::{Context, Tensors};

/// Sums the gradients and leaves each rank its own. Changes to buffers go to all.
pub(super) fn scatter(ctx: &Context, shards: &Shards, sums: &mut Tensors) -> Result<()> {
    let layout = sums.layout.clone();
    let (buffers, weights): (Vec<_>, Vec<_>) =
        sums.indices().partition(|&index| layout.parameters[index].is_buffer());
    sums.exchange(&buffers, |changes| ctx.group.all_reduce_list(changes))?;

    let owned = by_owner(ctx, shards, &weights);
    let mut parts: Vec<_> = owned.iter().map(|indices| sums.take(indices)).collect();
    ctx.group.reduce_scatter(&mut parts)?;
    sums.put(&owned[ctx.rank()], parts.swap_remove(ctx.rank()));
    sums.is_remote = Some((0..layout.parameters.len()).map(|index| !shards.is_own(index)).collect());
    Ok(())
}

/// Gives every rank the new values of the weights that their owners have `updated`.
pub(super) fn gather(ctx: &mut Context, updated: Vec<usize>) -> Result<()> {
    let owned = ctx.mesh.gather(updated)?;
    let is_new = |index| owned.iter().any(|own| own.binary_search(&index).is_ok());
    let mut weights = ctx.model.tensors_at(is_new);
    let mut parts: Vec<_> = owned.iter().map(|indices| weights.take(indices)).collect();
    let outcome = ctx.group.all_gather_parts(&mut parts, || ctx.model.release(&is_new));
    // Also after an error, since an exception hook may save them.
    owned.iter().zip(parts).for_each(|(indices, part)| weights.put(indices, part));
    ctx.model.set_tensors(&weights);
    outcome
}

fn by_owner(ctx: &Context, shards: &Shards, indices: &[usize]) -> Vec<Vec<usize>> {
    let mut owned = vec![Vec::new(); ctx.world_size()];
    indices.iter().for_each(|&index| owned[shards.owner(index)].push(index));
    owned
}
