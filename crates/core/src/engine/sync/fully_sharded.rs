//! Each rank gets the sum of its own part of every gradient, as in ZeRO's third stage. The backward passes have
//! summed them by now.

use std::sync::Arc;

use anyhow::Result;

use super::{GradientSums, GradientSync, RankState, SyncContext, WeightedSum};
use crate::Tensors;
use crate::comm::ReduceBucket;
use crate::engine::sharding::Sharding;
use crate::error::refuse;

pub(in crate::engine) struct FullySharded(pub(in crate::engine) Arc<dyn Sharding>);

impl GradientSync for FullySharded {
    fn name(&self) -> &str {
        "fsdp"
    }

    fn rank_state(&self) -> RankState {
        RankState::FullySharded
    }

    fn prepare(&mut self, ctx: &SyncContext) -> Result<()> {
        if let Some((optimizer, index)) = ctx.phases.iter().find_map(|phase| phase.needs_whole_tensors()) {
            refuse!(
                "{optimizer} may need all of `{}`, and under `fsdp` a rank has a flat part of it; choose `sharded`, \
                 or one of burn's optimizers that update each element alone, such as AdamW",
                ctx.model.layout().parameters[index].path()
            );
        }
        Ok(())
    }

    fn bucket_reducer(&self, ctx: &SyncContext) -> Option<ReduceBucket> {
        let (sharding, (empty, device)) = (self.0.clone(), ctx.for_buckets());
        Some(Box::new(move |mut sums: Vec<Tensors>, present, group| {
            let mut sum = sums.pop().unwrap_or_else(|| empty.clone());
            sum.fill_with_zeros(present, |_| &device);
            let shards = sharding.reduce_scatter(sum.take(present), group)?;
            present.iter().zip(shards).for_each(|(&index, shard)| sum.values[index] = shard);
            Ok(sum)
        }))
    }

    /// Only the changes to buffers are left, which go to all ranks.
    fn reduce(&mut self, sums: GradientSums, ctx: &SyncContext) -> Result<WeightedSum> {
        if let Some(&index) = sums.present.iter().find(|&&index| ctx.model.is_sharded(index)) {
            refuse!(
                "the step reads `{}` through a visitor or `base`, which under `fsdp` see only a placeholder; \
                 use `val` on the model's own field",
                ctx.model.layout().parameters[index].path()
            );
        }
        let mut sum = sums.all_reduce(ctx)?;
        sum.tensors.part = ctx.model.part();
        Ok(sum)
    }
}
