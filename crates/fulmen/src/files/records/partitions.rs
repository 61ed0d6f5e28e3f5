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

pub(super) type Rows = Vec<(Position, Row)>;

/// How a partition's rows become its items.
#[derive(Clone)]
pub(super) struct Buffering<I> {
    /// How many are taken at a time.
    pub(super) rows: usize,
    pub(super) shuffles: bool,
    pub(super) items_of: Arc<dyn Fn(Rows) -> Result<Vec<I>> + Send + Sync>,
}

pub(super) struct Partitions<I> {
    blocks: Vec<Vec<Block>>,
    buffering: Buffering<I>,
}

impl<I> Partitions<I> {
    /// Cuts the files, laid end to end, into equal parts.
    pub(super) fn new(
        files: &[Arc<dyn Format>],
        partitions: usize,
        buffering: Buffering<I>,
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
        Ok(Self { blocks, buffering })
    }
}

impl<I: Clone + Send + Sync + 'static> Stream for Partitions<I> {
    /// With the start of its buffer: the number of a block in this epoch's order, and a place in that.
    type Item = (I, Bookmark);

    fn partitions(&self) -> usize {
        self.blocks.len()
    }

    fn open(&self, Cursor { partition, offset, seed, bookmark, .. }: Cursor) -> Result<Items<Self::Item>> {
        let (mut blocks, buffering) = (self.blocks[partition].clone(), self.buffering.clone());
        if buffering.shuffles {
            shuffle(&mut blocks, &mut generator(seed, u64::MAX));
        }
        let start = bookmark.unwrap_or_default();
        let rows = Box::new(rows_from(blocks, start.place));
        let mut buffer =
            Buffer { rows, buffering, seed, start, offset: start.offset, items: Vec::new().into_iter() };
        while buffer.offset < offset && buffer.next()?.is_some() {}
        Ok(Box::new(std::iter::from_fn(move || buffer.next().transpose())))
    }

    fn bookmark(&self, (_, bookmark): &Self::Item) -> Option<Bookmark> {
        Some(*bookmark)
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
struct Buffer<I> {
    rows: Items<(u64, Position, Row)>,
    buffering: Buffering<I>,
    seed: u64,
    /// Where it was last filled from.
    start: Bookmark,
    /// That of the next item in the partition.
    offset: u64,
    items: std::vec::IntoIter<I>,
}

impl<I> Buffer<I> {
    fn next(&mut self) -> Result<Option<(I, Bookmark)>> {
        loop {
            if let Some(item) = self.items.next() {
                self.offset += 1;
                return Ok(Some((item, self.start)));
            }
            let rows = self.rows.by_ref().take(self.buffering.rows).collect::<Result<Vec<_>>>()?;
            let Some((block, first, _)) = rows.first() else { return Ok(None) };
            self.start = Bookmark { offset: self.offset, place: [*block, first.place] };
            let rows = rows.into_iter().map(|(_, position, row)| (position, row)).collect();
            let mut items = (self.buffering.items_of)(rows)?;
            if self.buffering.shuffles {
                shuffle(&mut items, &mut generator(self.seed, self.offset));
            }
            self.items = items.into_iter();
        }
    }
}

fn generator(seed: u64, stream: u64) -> HostRng {
    let mut rng = HostRng::seed_from_u64(seed);
    rng.set_stream(stream);
    rng
}
