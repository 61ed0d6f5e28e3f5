//! Local SGD, as a test of the `GradientSync` contract: each rank updates with its own gradients, and the ranks
//! average their weights every few steps.

mod tests;

use std::num::NonZeroU64;

use anyhow::ensure;
use fulmen::prelude::*;
use fulmen::strategies::Parallel;
use fulmen::{State, Strategy};
use fulmen_core::internal::{GradientSums, GradientSync, RankState, SyncContext, WeightedSum};

struct LocalSgd {
    inner: Parallel,
    period: NonZeroU64,
}

impl Strategy for LocalSgd {
    fn name(&self) -> &str {
        "local_sgd"
    }

    fn inner(&self) -> Option<&dyn Strategy> {
        Some(&self.inner)
    }

    fn gradient_sync(&self) -> Option<Box<dyn GradientSync>> {
        Some(Box::new(Averaging { period: self.period.get(), ..Averaging::default() }))
    }
}

#[derive(Default)]
struct Averaging {
    period: u64,
    /// The steps that updated since the last averaging.
    steps: u64,
    /// What this rank's batches weighed in them. The average is weighted by it, so an idle rank dilutes nothing.
    share: f64,
    /// The last `reduce`'s weight, which counts only if an update follows.
    pending: f64,
}

impl GradientSync for Averaging {
    fn name(&self) -> &str {
        "local_sgd"
    }

    fn rank_state(&self) -> RankState {
        RankState::Independent
    }

    fn reduce(&mut self, sums: GradientSums, ctx: &SyncContext) -> Result<WeightedSum> {
        let sum = sums.local(ctx);
        self.pending = sum.weight;
        Ok(sum)
    }

    fn after_update(&mut self, _: &[usize], ctx: &mut SyncContext) -> Result<()> {
        self.share += self.pending;
        self.steps += u64::from(ctx.is_last_phase());
        if ctx.is_last_phase() && self.steps >= self.period {
            let total: f64 = ctx.group().all_gather(self.share)?.iter().sum();
            let mut weights = ctx.weights();
            weights.update(|_, weight| weight.mul_scalar(self.share / total));
            ctx.group().all_reduce(&mut weights)?;
            ctx.set_weights(&weights);
            (self.steps, self.share) = (0, 0.0);
        }
        Ok(())
    }

    fn save(&mut self, ctx: &SyncContext) -> Result<Option<State>> {
        let shares = ctx.group().all_gather(self.share)?;
        // Just after an averaging the ranks have the same weights, so any job may resume from them.
        if shares.iter().all(|&share| share == 0.0) {
            return Ok(None);
        }
        Ok(Some(State::new(1, &(self.steps, shares))?))
    }

    fn load(&mut self, state: &State, ctx: &mut SyncContext) -> Result<()> {
        let (steps, shares): (u64, Vec<f64>) = state.read(1)?;
        let (rank, ranks, saved) = (ctx.group().rank(), ctx.group().size(), shares.len());
        ensure!(
            ranks == saved,
            "it was saved between two averagings with a world size of {saved}, and this run has {ranks}; \
             resume with {saved}, or from a checkpoint saved just after an averaging"
        );
        (self.steps, self.share) = (steps, shares[rank]);
        Ok(())
    }
}
