//! Data that is read in sequence and has no known length.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// The rest of one partition.
pub type Items<I> = Box<dyn Iterator<Item = Result<I>> + Send>;

/// A source of items in one or more partitions, such as the files of a corpus.
///
/// Position `p` of an epoch belongs to partition `p % partitions`, and partition `k` is read by rank
/// `k % world_size`, so a global batch holds the same items on any number of ranks. A partition that
/// has ended leaves its positions empty, which shrinks the last batches: keep partitions of similar
/// length, and their number a multiple of the rank count.
#[doc(alias = "IterableDataset")]
pub trait Stream: Send + Sync + 'static {
    /// One item. It is cloned when it is collated.
    type Item: Clone + Send + Sync + 'static;

    /// The number of partitions. It must not depend on the number of ranks.
    fn partitions(&self) -> usize {
        1
    }

    /// Reads a partition from a cursor on. A cursor past the end gives no items.
    fn open(&self, cursor: Cursor) -> Result<Items<Self::Item>>;

    /// A place from which the partition can be read again, to get the items after this one. Checkpoints keep the
    /// latest, so that a resumed run can seek to it. The default has none.
    fn bookmark(&self, _item: &Self::Item) -> Option<Bookmark> {
        None
    }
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
    /// One of this partition's [bookmarks](Stream::bookmark) from this epoch, at or before `offset`. It only saves
    /// reading: a cursor without one must give the same items.
    pub bookmark: Option<Bookmark>,
}

/// A place in a partition that can be reached without reading what comes before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    /// How many of the partition's items come before it.
    pub offset: u64,
    /// Where it is, in the stream's own terms, such as a file's number and a byte in that file.
    pub place: [u64; 2],
}

/// The latest bookmark of each partition in one epoch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Bookmarks {
    epoch: u64,
    partitions: BTreeMap<usize, Bookmark>,
}

impl Bookmarks {
    pub(crate) fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    /// Those that still hold in `epoch`.
    pub(super) fn of_epoch(self, epoch: u64) -> Self {
        if self.epoch == epoch { self } else { Self { epoch, partitions: BTreeMap::new() } }
    }

    pub(super) fn note(&mut self, partition: usize, bookmark: Bookmark) {
        let known = self.partitions.entry(partition).or_insert(bookmark);
        *known = std::cmp::max_by_key(*known, bookmark, |it| it.offset);
    }

    pub(crate) fn merge(mut self, other: Self) -> Self {
        let other = other.of_epoch(self.epoch).partitions;
        other.into_iter().for_each(|(partition, bookmark)| self.note(partition, bookmark));
        self
    }

    pub(super) fn get(&self, partition: usize) -> Option<Bookmark> {
        self.partitions.get(&partition).copied()
    }
}
