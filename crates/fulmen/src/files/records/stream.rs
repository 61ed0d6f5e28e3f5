//! The settings of a stream of records, and the sources that it makes.

use std::sync::Arc;

use anyhow::{Context, Result};
use fulmen_core::data::Source;
use serde::de::DeserializeOwned;

use super::partitions::{Buffering, Partitions, Rows};
use super::{Records, parse};
use crate::Error;

/// What [`RecordStream::map_batches`] takes at a time from a stream that is not shuffled.
const ROWS_IN_BATCH: usize = 1000;

/// [`Records`] that are read in sequence, in the same memory for any amount. A resumed run seeks to where it was.
#[must_use]
pub struct RecordStream<T> {
    records: Records<T>,
    partitions: usize,
    shuffle_buffer: usize,
}

impl<T: DeserializeOwned + 'static> RecordStream<T> {
    pub(super) fn new(records: Records<T>, partitions: usize) -> Self {
        Self { records, partitions, shuffle_buffer: 0 }
    }

    /// Reads the files' blocks in a new order each epoch, and shuffles so many `rows` at a time, over all partitions
    /// together. By default, and with 0, each partition keeps the files' order.
    pub fn shuffle_buffer(self, rows: usize) -> Self {
        Self { shuffle_buffer: rows, ..self }
    }

    /// A source with an item for each row.
    pub fn source(self) -> Result<Source<T>, Error> {
        Ok(self.items(1, Ok)?.transform(|(position, row), _| parse(&row, position)))
    }

    /// A source of the items that `map` makes from batches of rows, as to filter rows or to pack tokens into windows.
    /// A batch is a partition's share of the shuffle buffer, or else 1000 rows, and its items are shuffled afterwards.
    ///
    /// `map` never sees a corrupt row, and its own errors are never skipped. It must give the same items for the same
    /// rows, since a resumed run maps its current batch again. So that a resume refuses other settings of it, name
    /// them in a [`fingerprint`](Source::fingerprint).
    #[doc(alias("filter", "flat_map", "pack"))]
    pub fn map_batches<I: Clone + Send + Sync + 'static>(
        self,
        map: impl Fn(Vec<T>) -> Result<Vec<I>> + Send + Sync + 'static,
    ) -> Result<Source<I>, Error> {
        let items = self.items(ROWS_IN_BATCH, move |rows| {
            let (first, mut parsed, mut corrupt) = (rows[0].0.clone(), Vec::new(), Vec::new());
            for (position, row) in rows {
                match parse(&row, position.clone()) {
                    Ok(value) => parsed.push(value),
                    Err(_) => corrupt.push(Err((position, row))),
                }
            }
            let mapped = map(parsed).with_context(|| format!("mapping the rows from {first}"))?;
            Ok(corrupt.into_iter().chain(mapped.into_iter().map(Ok)).collect())
        })?;
        // A corrupt row stays an item, whose error comes when it is loaded.
        Ok(items.transform(|item, _| {
            item.map_err(|(position, row)| parse::<T>(&row, position).err().expect("it has failed before"))
        }))
    }

    fn items<I: Clone + Send + Sync + 'static>(
        self,
        unshuffled_rows: usize,
        items_of: impl Fn(Rows) -> Result<Vec<I>> + Send + Sync + 'static,
    ) -> Result<Source<I>, Error> {
        let Self { records, partitions, shuffle_buffer } = self;
        let shuffles = shuffle_buffer > 0;
        let rows = if shuffles { shuffle_buffer.div_ceil(partitions.max(1)) } else { unshuffled_rows };
        let buffering = Buffering { rows, shuffles, items_of: Arc::new(items_of) };
        let source = Source::stream(Partitions::new(&records.files, partitions, buffering)?);
        let fingerprint = format!("{}, shuffle buffer {shuffle_buffer}", records.fingerprint);
        Ok(source.transform(|(item, _), _| Ok(item)).fingerprint(fingerprint))
    }
}
