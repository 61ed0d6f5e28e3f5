//! Every rank gets the whole sum, and makes the same update.

use anyhow::Result;

use super::{GradientSums, GradientSync, RankState, SyncContext, WeightedSum};
use crate::comm::ReduceBucket;

pub(in crate::engine) struct AllReduce;

impl GradientSync for AllReduce {
    fn name(&self) -> &str {
        "all_reduce"
    }

    fn rank_state(&self) -> RankState {
        RankState::Replicated
    }

    fn bucket_reducer(&self, ctx: &SyncContext) -> Option<ReduceBucket> {
        let (empty, device) = ctx.for_buckets();
        Some(Box::new(move |sums, present, group| {
            group.all_reduce_gradients(
                if sums.is_empty() { vec![empty.clone()] } else { sums },
                present,
                |_| &device,
            )
        }))
    }

    fn reduce(&mut self, sums: GradientSums, ctx: &SyncContext) -> Result<WeightedSum> {
        Ok(sums.all_reduce(ctx)?)
    }
}
