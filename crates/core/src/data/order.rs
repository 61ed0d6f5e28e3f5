//! The order in which an epoch visits a dataset's items.

use anyhow::{Result, ensure};
use rand::RngExt;

use crate::seed::{HostRng, shuffle};

/// Chooses an epoch's indices. The result must depend on nothing but the arguments, because every
/// rank and every resumed run computes it again.
#[doc(alias = "Sampler")]
pub trait Order: Send + Sync + 'static {
    /// How many indices an epoch has, for a dataset of `items`.
    fn epoch_length(&self, items: usize) -> usize {
        items
    }

    /// The indices of one epoch. `rng` is derived from the run's seed and the epoch.
    fn indices(&self, items: usize, epoch: u64, rng: &mut HostRng) -> Result<Vec<usize>>;
}

pub(super) struct Shuffled;

impl Order for Shuffled {
    fn indices(&self, items: usize, _epoch: u64, rng: &mut HostRng) -> Result<Vec<usize>> {
        let mut indices: Vec<_> = (0..items).collect();
        shuffle(&mut indices, rng);
        Ok(indices)
    }
}

/// Draws items with replacement, in proportion to their weights.
pub struct Weighted {
    weights: Vec<f64>,
    draws: Option<usize>,
}

impl Weighted {
    /// One weight for each item. An epoch has as many draws as the dataset has items.
    pub fn new(weights: Vec<f64>) -> Self {
        Self { weights, draws: None }
    }

    /// Sets the number of draws in an epoch.
    pub fn draws(self, draws: usize) -> Self {
        Self { draws: Some(draws), ..self }
    }
}

impl Order for Weighted {
    fn epoch_length(&self, items: usize) -> usize {
        self.draws.unwrap_or(items)
    }

    fn indices(&self, items: usize, _epoch: u64, rng: &mut HostRng) -> Result<Vec<usize>> {
        ensure!(self.weights.len() == items, "{} weights were given for {items} items", self.weights.len());
        let mut total = 0.0;
        let mut running_totals = Vec::with_capacity(items);
        for (index, &weight) in self.weights.iter().enumerate() {
            ensure!(weight.is_finite() && weight >= 0.0, "item {index} has weight {weight}; give 0 or more");
            total += weight;
            running_totals.push(total);
        }
        ensure!(
            total > 0.0 && total.is_finite(),
            "the weights add up to {total}; give some item a weight above 0"
        );
        let mut draw = || {
            let point = (1.0 - rng.random::<f64>()) * total;
            running_totals.partition_point(|&sum| sum < point)
        };
        Ok((0..self.epoch_length(items)).map(|_| draw()).collect())
    }
}

/// Shuffles, but keeps items of similar length together so that batches need little padding.
pub struct Bucketed {
    lengths: Vec<usize>,
    bucket: usize,
}

impl Bucketed {
    /// Items are sorted within pools of this many buckets, so that a bucket's members vary by epoch.
    const BUCKETS_IN_POOL: usize = 64;

    /// One length for each item. Make `bucket` the global batch size.
    pub fn new(lengths: Vec<usize>, bucket: usize) -> Self {
        Self { lengths, bucket }
    }
}

impl Order for Bucketed {
    fn indices(&self, items: usize, epoch: u64, rng: &mut HostRng) -> Result<Vec<usize>> {
        ensure!(self.lengths.len() == items, "{} lengths were given for {items} items", self.lengths.len());
        ensure!(self.bucket > 0, "a bucket of 0 items holds nothing; give the global batch size");
        let mut indices = Shuffled.indices(items, epoch, rng)?;
        for pool in indices.chunks_mut(self.bucket.saturating_mul(Self::BUCKETS_IN_POOL)) {
            pool.sort_by_key(|&index| self.lengths[index]);
        }
        // The short bucket stays last, so that the others line up with the batches.
        let full = indices.chunks_exact(self.bucket);
        let short = full.remainder();
        let mut buckets: Vec<_> = full.collect();
        shuffle(&mut buckets, rng);
        buckets.push(short);
        Ok(buckets.concat())
    }
}
