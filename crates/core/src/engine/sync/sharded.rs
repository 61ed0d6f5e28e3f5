//! A sharded optimizer, as in ZeRO's second stage. Each parameter has one rank as its owner, which gets the sum of
//! its gradients, keeps its optimizer state, updates it, and sends the new value to the other ranks.

use std::cmp::Reverse;

use anyhow::Result;
use burn::tensor::DType;

use super::{GradientSums, GradientSync, RankState, SyncContext, WeightedSum};
use crate::comm::{Group, ReduceBucket};
use crate::error::{Error, refuse};
use crate::optim::Phase;
use crate::{Parameter, Tensors};

#[derive(Default)]
pub(in crate::engine) struct ShardedOptimizer {
    /// For each phase, the owner of each parameter.
    owners: Vec<Vec<usize>>,
    rank: usize,
}

impl GradientSync for ShardedOptimizer {
    fn name(&self) -> &str {
        "sharded"
    }

    fn rank_state(&self) -> RankState {
        RankState::Sharded
    }

    fn prepare(&mut self, ctx: &SyncContext) -> Result<()> {
        let parameters = &ctx.model.layout().parameters;
        if let Some(wide) = parameters.iter().find(|parameter| parameter.dtype == DType::F64) {
            refuse!("`{}` is in f64, and a sharded run passes weights in f32; choose `ddp`", wide.path());
        }
        self.rank = ctx.group.rank();
        self.owners =
            ctx.phases.iter().map(|phase| assign_owners(parameters, phase, ctx.group.size())).collect();
        Ok(())
    }

    fn keeps_optimizer_state(&self, phase: usize, parameter: usize) -> bool {
        self.owners[phase][parameter] == self.rank
    }

    fn bucket_reducer(&self, ctx: &SyncContext) -> Option<ReduceBucket> {
        let (owners, (empty, device)) = (self.owners[ctx.phase].clone(), ctx.for_buckets());
        Some(Box::new(move |mut sums: Vec<Tensors>, present, group| {
            let mut sum = sums.pop().unwrap_or_else(|| empty.clone());
            sum.fill_with_zeros(present, |_| &device);
            send_to_owners(&mut sum, present, &owners, group).map(|()| sum)
        }))
    }

    /// Each gradient goes to its owner. The changes to buffers go to all ranks.
    fn reduce(&mut self, mut sums: GradientSums, ctx: &SyncContext) -> Result<WeightedSum> {
        let (present, weight) = (std::mem::take(&mut sums.present), sums.total_weight);
        let (mut tensors, owners) = (sums.local(ctx).tensors, &self.owners[ctx.phase]);
        tensors.fill_with_zeros(&present, |path| ctx.device_of(path));
        let (buffers, weights): (Vec<_>, Vec<_>) =
            present.into_iter().partition(|&index| tensors.layout.parameters[index].is_buffer());
        tensors.exchange(&buffers, |changes| ctx.group.all_reduce_list(changes))?;
        send_to_owners(&mut tensors, &weights, owners, ctx.group)?;
        tensors.is_remote = Some(owners.iter().map(|&owner| owner != self.rank).collect());
        Ok(WeightedSum { tensors, weight })
    }

    /// Gives every rank the weights that their owners have updated.
    fn after_update(&mut self, updated: &[usize], ctx: &mut SyncContext) -> Result<()> {
        let by_owner = ctx.group.all_gather(updated.to_vec())?;
        let is_updated = |index| by_owner.iter().any(|indices| indices.binary_search(&index).is_ok());
        let mut weights = ctx.model.tensors_at(is_updated);
        let mut parts: Vec<_> = by_owner.iter().map(|indices| weights.take(indices)).collect();
        let outcome = ctx.group.all_gather_parts(&mut parts, || ctx.model.release(&is_updated));
        // The model gets its weights back after an error too, since an exception hook may save them.
        by_owner.iter().zip(parts).for_each(|(indices, part)| weights.put(indices, part));
        ctx.set_weights(&weights);
        Ok(outcome?)
    }
}

/// Replaces the gradients at `indices` by their sums on their owners, and removes them on the other ranks.
fn send_to_owners(
    tensors: &mut Tensors,
    indices: &[usize],
    owners: &[usize],
    group: &Group,
) -> Result<(), Error> {
    let mut by_owner = vec![Vec::new(); group.size()];
    indices.iter().for_each(|&index| by_owner[owners[index]].push(index));
    let mut parts: Vec<_> = by_owner.iter().map(|indices| tensors.take(indices)).collect();
    group.reduce_scatter(&mut parts)?;
    tensors.put(&by_owner[group.rank()], parts.swap_remove(group.rank()));
    Ok(())
}

/// Gives each parameter, largest first, to the rank that has least so far. The trainable ones go before the frozen
/// ones, so that the shards are even both before and after unfreezing. A parameter is never split, because an
/// optimizer may need all of it, as Muon does.
fn assign_owners(parameters: &[Parameter], phase: &Phase, ranks: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..parameters.len()).filter(|&index| phase.owns(index)).collect();
    order.sort_by_key(|&index| (!parameters[index].is_trainable(), Reverse(parameters[index].elements())));
    let (mut owners, mut loads) = (vec![0; parameters.len()], vec![0; ranks]);
    for index in order {
        let least_loaded = (0..ranks).min_by_key(|&rank| loads[rank]).expect("a job has a rank");
        loads[least_loaded] += parameters[index].elements();
        owners[index] = least_loaded;
    }
    owners
}
