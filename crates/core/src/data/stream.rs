//! Data that is read in sequence and has no known length.

use std::ops::Range;

use anyhow::{Context, Result};

use super::loader::{Key, Opener, Ticket};
use crate::error::guard;

/// The rest of one partition.
pub type Items<I> = Box<dyn Iterator<Item = Result<I>> + Send>;

/// A source of items in one or more partitions, such as the files of a corpus.
///
/// Position `p` of an epoch belongs to partition `p % partitions`, and partition `k` is read by rank
/// `k % world_size`, so a global batch holds the same items on any number of ranks. A partition that
/// has run dry leaves its positions empty, which shrinks the last batches: keep partitions of like
/// length, and their number a multiple of the rank count.
pub trait Stream: Send + Sync + 'static {
    /// One item. It is cloned when it is collated.
    type Item: Clone + Send + Sync + 'static;

    /// The number of partitions. It must not depend on the number of ranks.
    fn partitions(&self) -> usize {
        1
    }

    /// Reads a partition from a cursor on. A cursor past the end gives no items.
    fn open(&self, cursor: Cursor) -> Result<Items<Self::Item>>;
}

/// A place in a stream. Checkpoints save it, and a resumed run opens the stream there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cursor {
    /// The partition to read.
    pub partition: usize,
    /// How many of its items to skip.
    pub offset: u64,
    /// The epoch, from 0.
    pub epoch: u64,
    /// A seed for this partition and epoch, for streams that shuffle.
    pub seed: u64,
}

/// The partitions that one process reads in one epoch.
pub(super) struct Reader {
    open: Opener,
    partitions: u64,
    /// A partition that cannot fill all of its positions in a batch gives none.
    drop_last: bool,
    mine: Vec<Partition>,
}

struct Partition {
    cursor: Cursor,
    items: Option<Items<Key>>,
    is_dry: bool,
}

impl Reader {
    /// `cursors` are at the starts of this process's partitions; reading begins at `position`.
    pub(super) fn new(
        open: Opener,
        partitions: usize,
        cursors: Vec<Cursor>,
        position: u64,
        drop_last: bool,
    ) -> Self {
        let partitions = partitions as u64;
        let partition = |cursor: Cursor| {
            let offset = position.saturating_sub(cursor.partition as u64).div_ceil(partitions);
            Partition { cursor: Cursor { offset, ..cursor }, items: None, is_dry: false }
        };
        Self { open, partitions, drop_last, mine: cursors.into_iter().map(partition).collect() }
    }

    pub(super) fn is_dry(&self) -> bool {
        self.mine.iter().all(|partition| partition.is_dry)
    }

    /// This process's items at the next `positions`.
    pub(super) fn read(&mut self, positions: Range<u64>) -> Result<Vec<Ticket>> {
        let mut tickets = Vec::new();
        for partition in &mut self.mine {
            let before = tickets.len();
            while !partition.is_dry {
                let Cursor { partition: index, offset, .. } = partition.cursor;
                let position = offset * self.partitions + index as u64;
                if position >= positions.end {
                    break;
                }
                let key = guard(|| partition.next(&self.open));
                let key = key.with_context(|| format!("item {offset} of partition {index}"))?;
                tickets.extend(key.map(|key| Ticket { position, key }));
            }
            if partition.is_dry && self.drop_last {
                tickets.truncate(before);
            }
        }
        tickets.sort_by_key(|ticket| ticket.position);
        Ok(tickets)
    }
}

impl Partition {
    fn next(&mut self, open: &Opener) -> Result<Option<Key>> {
        let items = match &mut self.items {
            Some(items) => items,
            unopened => unopened.insert(open(self.cursor)?),
        };
        let key = items.next().transpose()?;
        self.cursor.offset += 1;
        if key.is_none() {
            self.is_dry = true;
            self.items = None;
        }
        Ok(key)
    }
}
