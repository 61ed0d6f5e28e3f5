//! Data that is read in sequence and has no known length.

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
    partitions: u64,
    /// A partition that cannot fill all of its positions in a batch gives none.
    pub(super) drop_last: bool,
    /// The ones that still have an item.
    live: Vec<Partition>,
}

/// It is read one item ahead, so whether it is dry depends on the position alone, resumed or not.
struct Partition {
    cursor: Cursor,
    items: Items<Key>,
    next: Option<Key>,
}

impl Reader {
    /// `cursors` are at the starts of this process's partitions; reading begins at `position`.
    pub(super) fn new(
        open: &Opener,
        partitions: usize,
        cursors: Vec<Cursor>,
        position: u64,
        drop_last: bool,
    ) -> Result<Self> {
        let (partitions, mut live) = (partitions as u64, Vec::new());
        for start in cursors {
            let cursor = Cursor {
                offset: position.saturating_sub(start.partition as u64).div_ceil(partitions),
                ..start
            };
            let items =
                guard(|| open(cursor)).with_context(|| format!("opening partition {}", cursor.partition))?;
            let mut partition = Partition { cursor, items, next: None };
            partition.read_ahead()?;
            live.extend(partition.next.is_some().then_some(partition));
        }
        Ok(Self { partitions, drop_last, live })
    }

    pub(super) fn is_dry(&self) -> bool {
        self.live.is_empty()
    }

    /// This process's items at the positions that are left before `end`.
    pub(super) fn read(&mut self, end: u64) -> Result<Vec<Ticket>> {
        let mut tickets = Vec::new();
        for partition in &mut self.live {
            let before = tickets.len();
            loop {
                let position = partition.cursor.offset * self.partitions + partition.cursor.partition as u64;
                if position >= end {
                    break;
                }
                let Some(key) = partition.next.take() else {
                    tickets.truncate(if self.drop_last { before } else { usize::MAX });
                    break;
                };
                tickets.push(Ticket { position, key });
                partition.cursor.offset += 1;
                partition.read_ahead()?;
            }
        }
        self.live.retain(|partition| partition.next.is_some());
        tickets.sort_by_key(|ticket| ticket.position);
        Ok(tickets)
    }
}

impl Partition {
    fn read_ahead(&mut self) -> Result<()> {
        let Cursor { partition, offset, .. } = self.cursor;
        self.next = guard(|| self.items.next().transpose())
            .with_context(|| format!("item {offset} of partition {partition}"))?;
        Ok(())
    }
}
