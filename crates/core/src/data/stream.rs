//! Data that is read in sequence and has no known length.

use anyhow::Result;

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
