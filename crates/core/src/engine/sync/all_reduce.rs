//! Every rank gets the whole sum, and makes the same update.

use anyhow::Result;

use super::{GradientSums, GradientSync, RankState, SyncContext, WeightedSum};

pub(in crate::engine) struct AllReduce;

impl GradientSync for AllReduce {
    fn name(&self) -> &str {
        "all_reduce"
    }

    fn rank_state(&self) -> RankState {
        RankState::Replicated
    }

    fn reduce(&mut self, sums: GradientSums, ctx: &SyncContext) -> Result<WeightedSum> {
        Ok(sums.all_reduce(ctx)?)
    }
}
