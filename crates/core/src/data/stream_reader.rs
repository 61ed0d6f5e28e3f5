//! Reads this process's partitions of a stream, by position.

use anyhow::{Context, Result};

use super::loader::{ItemRef, Key, Opener};
use super::{Cursor, Items};
use crate::error::guard;

/// The partitions that one process reads in one epoch.
pub(super) struct StreamReader {
    partitions: u64,
    /// A partition that cannot fill all of its positions in a batch gives none.
    pub(super) drop_last: bool,
    /// The partitions that still have an item.
    live: Vec<Partition>,
}

/// A partition is read one item ahead, so its end is noticed at the same position with or without a resume.
struct Partition {
    cursor: Cursor,
    items: Items<Key>,
    next: Option<Key>,
}

impl StreamReader {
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
            let offset = position.saturating_sub(start.partition as u64).div_ceil(partitions);
            let cursor =
                Cursor { offset, bookmark: start.bookmark.filter(|it| it.offset <= offset), ..start };
            let items =
                guard(|| open(cursor)).with_context(|| format!("opening partition {}", cursor.partition))?;
            let mut partition = Partition { cursor, items, next: None };
            partition.read_ahead()?;
            live.extend(partition.next.is_some().then_some(partition));
        }
        Ok(Self { partitions, drop_last, live })
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.live.is_empty()
    }

    /// This process's items at the positions that are left before `end`.
    pub(super) fn read(&mut self, end: u64) -> Result<Vec<ItemRef>> {
        let mut items = Vec::new();
        for partition in &mut self.live {
            let before = items.len();
            loop {
                let position = partition.cursor.offset * self.partitions + partition.cursor.partition as u64;
                if position >= end {
                    break;
                }
                let Some(key) = partition.next.take() else {
                    items.truncate(if self.drop_last { before } else { usize::MAX });
                    break;
                };
                items.push(ItemRef { position, key });
                partition.cursor.offset += 1;
                partition.read_ahead()?;
            }
        }
        self.live.retain(|partition| partition.next.is_some());
        items.sort_by_key(|item| item.position);
        Ok(items)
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
