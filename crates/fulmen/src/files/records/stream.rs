//! Files of records as a stream: equal partitions, a shuffle buffer, and bookmarks to resume from.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use fulmen_core::data::{Bookmark, Cursor, Items, Stream};
use fulmen_core::internal::{refuse, shuffle};
use fulmen_core::rand::SeedableRng;

use super::file::{Format, Position, Row};
use crate::{Error, HostRng};

const MOST_PARTITIONS: usize = 1 << 16;

#[derive(Clone)]
struct Block {
    file: Arc<dyn Format>,
    places: Range<u64>,
}

#[derive(Clone)]
pub(super) struct Item {
    pub(super) row: Row,
    pub(super) position: Position,
    /// Where its buffer starts: the number of a block in this epoch's order, and a place in that.
    bookmark: Bookmark,
}

pub(super) struct Partitions {
    blocks: Vec<Vec<Block>>,
    /// Rows in each partition's buffer, unless they are not shuffled.
    buffer: Option<usize>,
}

impl Partitions {
    /// Cuts the files, laid end to end, into equal parts.
    pub(super) fn new(
        files: &[Arc<dyn Format>],
        partitions: usize,
        shuffle_buffer: usize,
    ) -> Result<Self, Error> {
        if !(1..=MOST_PARTITIONS).contains(&partitions) {
            refuse!("a stream cannot have {partitions} partitions; give 1 to {MOST_PARTITIONS}");
        }
        let total: u128 = files.iter().map(|file| u128::from(file.size())).sum();
        let start_of = |partition: usize| (total * partition as u128 / partitions as u128) as u64;
        let (mut blocks, mut before, mut partition) = (vec![Vec::new(); partitions], 0, 0);
        for file in files {
            let (mut start, end) = (before, before + file.size());
            while start < end {
                while start_of(partition + 1) <= start {
                    partition += 1;
                }
                let part = start - before..start_of(partition + 1).min(end) - before;
                start = before + part.end;
                blocks[partition]
                    .extend(file.blocks(part).into_iter().map(|places| Block { file: file.clone(), places }));
            }
            before = end;
        }
        let empty = blocks.iter().filter(|blocks| blocks.is_empty()).count();
        if empty > 0 {
            tracing::warn!(
                "{empty} of the stream's {partitions} partitions are empty, which shrinks every batch; \
                 give fewer, or more files if they are gzipped"
            );
        }
        Ok(Self { blocks, buffer: (shuffle_buffer > 0).then(|| shuffle_buffer.div_ceil(partitions)) })
    }
}

impl Stream for Partitions {
    type Item = Item;

    fn partitions(&self) -> usize {
        self.blocks.len()
    }

    fn open(&self, Cursor { partition, offset, seed, bookmark, .. }: Cursor) -> Result<Items<Item>> {
        let mut blocks = self.blocks[partition].clone();
        if self.buffer.is_some() {
            shuffle(&mut blocks, &mut generator(seed, u64::MAX));
        }
        let start = bookmark.unwrap_or_default();
        let rows = Box::new(rows_from(blocks, start.place));
        let mut buffer =
            Buffer { rows, size: self.buffer.unwrap_or(1), seed, read: start.offset, items: Vec::new() };
        for _ in start.offset..offset {
            if buffer.next()?.is_none() {
                break;
            }
        }
        Ok(Box::new(std::iter::from_fn(move || buffer.next().transpose())))
    }

    fn bookmark(&self, item: &Item) -> Option<Bookmark> {
        Some(item.bookmark)
    }
}

/// The rows from a place in one of the `blocks` on, each with the number of its block.
fn rows_from(
    blocks: Vec<Block>,
    [first, place]: [u64; 2],
) -> impl Iterator<Item = Result<(u64, Position, Row)>> {
    (0..).zip(blocks).skip(first as usize).flat_map(move |(number, Block { file, places })| {
        let from = if number == first { place.max(places.start) } else { places.start };
        let rows = file.clone().read(places, from).unwrap_or_else(|cause| Box::new([Err(cause)].into_iter()));
        rows.map(move |row| {
            let (place, row) = row.with_context(|| file.file().path.display().to_string())?;
            Ok((number, Position { file: file.clone(), place }, row))
        })
    })
}

/// It is filled, shuffled and emptied as a whole. One that is topped up would hold rows from far back, which a
/// resumed run would have to find again.
struct Buffer {
    rows: Items<(u64, Position, Row)>,
    size: usize,
    seed: u64,
    /// The partition's rows that have gone into it.
    read: u64,
    items: Vec<Item>,
}

impl Buffer {
    fn next(&mut self) -> Result<Option<Item>> {
        if self.items.is_empty() {
            let mut start = None;
            for row in self.rows.by_ref().take(self.size) {
                let (block, position, row) = row?;
                let bookmark =
                    *start.get_or_insert(Bookmark { offset: self.read, place: [block, position.place] });
                self.items.push(Item { row, position, bookmark });
            }
            if self.items.len() > 1 {
                shuffle(&mut self.items, &mut generator(self.seed, self.read));
            }
            self.read += self.items.len() as u64;
        }
        Ok(self.items.pop())
    }
}

fn generator(seed: u64, stream: u64) -> HostRng {
    let mut rng = HostRng::seed_from_u64(seed);
    rng.set_stream(stream);
    rng
}
