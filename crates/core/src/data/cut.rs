//! Cuts an epoch into this process's slices, step by step, without loading anything.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::loader::{Extent, Key, Loader, Ticket};
use super::stream::Reader;
use super::{Batching, Cursor};
use crate::error::guard;
use crate::seed::{self, Purpose};

/// Which part of an epoch to cut, and for whom.
#[derive(Clone, Copy)]
pub(super) struct Cutting {
    pub(super) batching: Batching,
    pub(super) batches_per_step: usize,
    pub(super) rank: usize,
    pub(super) processes: usize,
    pub(super) devices: usize,
    pub(super) epoch: u64,
    pub(super) epoch_seed: u64,
    pub(super) position: u64,
}

/// This process's part of one step.
pub(super) struct Window {
    /// Rounds run in turn. A round has a slice for each device, less any that would be empty.
    pub(super) rounds: Vec<Vec<Vec<Ticket>>>,
    /// The positions that the step covers, over all processes.
    pub(super) positions: Range<u64>,
    /// Whether this process has, or may have, items after it.
    pub(super) has_more: bool,
}

enum Supply {
    InOrder,
    Ordered(Vec<usize>),
    Stream(Reader),
}

pub(super) struct Cutter {
    cutting: Cutting,
    supply: Supply,
    /// A stream is read one step ahead, because `drop_last` may leave the next step nothing.
    ahead: Option<Window>,
}

impl Cutter {
    pub(super) fn new(loader: &Loader, cutting: Cutting) -> Result<Self> {
        let Cutting { epoch, epoch_seed, .. } = cutting;
        let supply = match (&loader.extent, &loader.order) {
            (Extent::Indexed { .. }, None) => Supply::InOrder,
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
                Supply::Ordered(indices)
            }
            (Extent::Stream { partitions, open }, _) => {
                let start = |partition| {
                    let seed = seed::derive(epoch_seed, Purpose::Order, &[partition as u64]);
                    Cursor { partition, offset: 0, epoch, seed }
                };
                let mine = (cutting.rank..*partitions).step_by(cutting.processes).map(start).collect();
                Supply::Stream(Reader::new(open, *partitions, mine, cutting.position, loader.drop_last)?)
            }
        };
        Ok(Self { cutting, supply, ahead: None })
    }

    /// The next step's window. Past the end they are empty, for a rank that must keep up with others.
    pub(super) fn next(&mut self) -> Result<Window> {
        let mut window = self.ahead.take().map_or_else(|| self.cut(), Ok)?;
        if window.has_more && matches!(&self.supply, Supply::Stream(reader) if reader.drop_last) {
            let ahead = self.cut()?;
            window.has_more = ahead.has_more || !ahead.rounds.is_empty();
            self.ahead = Some(ahead);
        }
        Ok(window)
    }

    fn cut(&mut self) -> Result<Window> {
        let Cutting { batching, batches_per_step, devices, position: start, .. } = self.cutting;
        let end = batching.end.unwrap_or(u64::MAX);
        let mut rounds = Vec::new();
        for _ in 0..batches_per_step {
            let from = self.cutting.position;
            if from >= end {
                break;
            }
            self.cutting.position = end.min(from + batching.batch);
            let share = self.share(from..self.cutting.position)?;
            rounds.extend(split(share, batching.cuts).into_iter().map(|round| split(round, devices)));
        }
        let is_dry = matches!(&self.supply, Supply::Stream(reader) if reader.is_dry());
        Ok(Window {
            rounds,
            positions: start..self.cutting.position,
            has_more: self.cutting.position < end && !is_dry,
        })
    }

    fn share(&mut self, batch: Range<u64>) -> Result<Vec<Ticket>> {
        let Cutting { rank, processes, .. } = self.cutting;
        let mine = even_part((batch.end - batch.start) as usize, processes, rank);
        let positions = mine.map(|offset| batch.start as usize + offset);
        let ticket = |position: usize, index| Ticket { position: position as u64, key: Key::Index(index) };
        Ok(match &mut self.supply {
            Supply::InOrder => positions.map(|position| ticket(position, position)).collect(),
            Supply::Ordered(indices) => {
                positions.map(|position| ticket(position, indices[position])).collect()
            }
            Supply::Stream(reader) => reader.read(batch.end)?,
        })
    }
}

/// Part `index` of `len` things in `parts` runs whose lengths differ by at most one, longest first.
fn even_part(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

/// Cuts `tickets` evenly, leaving out the empty parts.
fn split(tickets: Vec<Ticket>, parts: usize) -> Vec<Vec<Ticket>> {
    match parts.min(tickets.len()) {
        1 => vec![tickets],
        parts => (0..parts).map(|index| tickets[even_part(tickets.len(), parts, index)].to_vec()).collect(),
    }
}
