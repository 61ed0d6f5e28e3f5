//! Splits an epoch into this process's micro-batches, step by step, without loading any item.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::loader::{Extent, ItemRef, Key, Loader};
use super::stream_reader::StreamReader;
use super::{Batching, Bookmarks, Cursor};
use crate::error::guard;
use crate::seed::{self, Purpose};

/// Which part of an epoch to split, and for which rank.
#[derive(Clone, Copy)]
pub(super) struct SamplerConfig {
    pub(super) batching: Batching,
    pub(super) batches_per_step: usize,
    pub(super) rank: usize,
    pub(super) processes: usize,
    pub(super) devices: usize,
    pub(super) epoch: u64,
    pub(super) epoch_seed: u64,
    pub(super) position: u64,
}

/// This process's items in one step.
pub(super) struct StepItems {
    /// For each round, the items of each micro-batch. Empty micro-batches are left out.
    pub(super) rounds: Vec<Vec<Vec<ItemRef>>>,
    /// The positions that the step covers, over all processes.
    pub(super) positions: Range<u64>,
    /// Whether this process has, or may have, items after it.
    pub(super) has_more: bool,
}

enum ItemSource {
    InOrder,
    Ordered(Vec<usize>),
    Stream(StreamReader),
}

pub(super) struct Sampler {
    config: SamplerConfig,
    source: ItemSource,
    /// A stream is read one step ahead, because `drop_last` may leave the next step nothing.
    ahead: Option<StepItems>,
}

impl Sampler {
    pub(super) fn new(loader: &Loader, config: SamplerConfig, bookmarks: &Bookmarks) -> Result<Self> {
        let SamplerConfig { epoch, epoch_seed, .. } = config;
        let source = match (&loader.extent, &loader.order) {
            (Extent::Indexed { .. }, None) => ItemSource::InOrder,
            (&Extent::Indexed { len }, Some(order)) => {
                let indices = guard(|| order.indices(len, epoch, &mut seed::host_rng(epoch_seed)));
                let (indices, promised) = (indices.context("ordering the items")?, order.epoch_length(len));
                ensure!(
                    indices.len() == promised,
                    "the order gave {} indices, not {promised}",
                    indices.len()
                );
                let largest = indices.iter().copied().max().unwrap_or(0);
                ensure!(largest < len, "the order gave index {largest}, but the dataset has {len} items");
                ItemSource::Ordered(indices)
            }
            (Extent::Stream { partitions, open }, _) => {
                let start = |partition| {
                    let seed = seed::derive(epoch_seed, Purpose::Order, &[partition as u64]);
                    Cursor { partition, offset: 0, epoch, seed, bookmark: bookmarks.get(partition) }
                };
                let own = (config.rank..*partitions).step_by(config.processes).map(start).collect();
                ItemSource::Stream(StreamReader::new(
                    open,
                    *partitions,
                    own,
                    config.position,
                    loader.drop_last,
                )?)
            }
        };
        Ok(Self { config, source, ahead: None })
    }

    /// The next step's items. Past the end there are none, because other ranks may still have some.
    pub(super) fn next(&mut self) -> Result<StepItems> {
        let mut step = self.ahead.take().map_or_else(|| self.sample(), Ok)?;
        if step.has_more && matches!(&self.source, ItemSource::Stream(reader) if reader.drop_last) {
            let ahead = self.sample()?;
            step.has_more = ahead.has_more || !ahead.rounds.is_empty();
            self.ahead = Some(ahead);
        }
        Ok(step)
    }

    fn sample(&mut self) -> Result<StepItems> {
        let SamplerConfig { batching, batches_per_step, devices, position: start, .. } = self.config;
        let end = batching.end.unwrap_or(u64::MAX);
        let mut rounds = Vec::new();
        for _ in 0..batches_per_step {
            let from = self.config.position;
            if from >= end {
                break;
            }
            self.config.position = end.min(from + batching.batch);
            let own_items = self.own_items(from..self.config.position)?;
            rounds.extend(split(own_items, batching.rounds).into_iter().map(|round| split(round, devices)));
        }
        let is_exhausted = matches!(&self.source, ItemSource::Stream(reader) if reader.is_exhausted());
        Ok(StepItems {
            rounds,
            positions: start..self.config.position,
            has_more: self.config.position < end && !is_exhausted,
        })
    }

    fn own_items(&mut self, batch: Range<u64>) -> Result<Vec<ItemRef>> {
        let SamplerConfig { rank, processes, .. } = self.config;
        let own = even_part((batch.end - batch.start) as usize, processes, rank);
        let positions = own.map(|offset| batch.start as usize + offset);
        let item = |position: usize, index| ItemRef { position: position as u64, key: Key::Index(index) };
        Ok(match &mut self.source {
            ItemSource::InOrder => positions.map(|position| item(position, position)).collect(),
            ItemSource::Ordered(indices) => {
                positions.map(|position| item(position, indices[position])).collect()
            }
            ItemSource::Stream(reader) => reader.read(batch.end)?,
        })
    }
}

/// Part `index` of `len` things in `parts` runs whose lengths differ by at most one, longest first.
fn even_part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

/// Cuts `items` evenly, leaving out the empty parts.
fn split(items: Vec<ItemRef>, parts: usize) -> Vec<Vec<ItemRef>> {
    match parts.min(items.len()) {
        1 => vec![items],
        parts => (0..parts).map(|index| items[even_part(items.len(), parts, index)].to_vec()).collect(),
    }
}
