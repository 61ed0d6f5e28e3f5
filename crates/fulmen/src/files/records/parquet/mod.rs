//! Parquet. A row's place is its number in the file.

mod rows;

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use fulmen_core::data::Items;
use fulmen_core::internal::guard;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use serde::de::DeserializeOwned;

pub(super) use self::rows::parse;
use super::file::{DataFile, Format, Load, Row, cut_at};

/// Rows that are decoded together. One row may hold a whole image.
const BATCH: u64 = 256;
/// The footer is read for each block, and grows with the row groups. So a file with more has several in a block.
const MOST_BLOCKS: usize = 64;

/// It keeps no footer, since those of all files together may be large.
pub(super) struct Parquet {
    file: DataFile,
    columns: ProjectionMask,
    /// Where each row group starts, and where the last one ends.
    groups: Vec<u64>,
}

impl Parquet {
    pub(super) fn open<T: DeserializeOwned>(file: DataFile) -> Result<Self> {
        let opened = file.open().context("cannot open it")?;
        let footer = guard(|| Ok(ArrowReaderMetadata::load(&opened, Default::default())?))
            .context("it is not a whole Parquet file; fetch it again")?;
        let names: Vec<_> = footer.schema().fields().iter().map(|field| field.name().as_str()).collect();
        let fields = rows::fields_of::<T>();
        let wanted: Vec<_> =
            (0..names.len()).filter(|&column| fields.is_none_or(|it| it.contains(&names[column]))).collect();
        ensure!(
            !wanted.is_empty(),
            "it has none of the columns {:?}; name the fields after its own, which are {names:?}",
            fields.unwrap_or_default()
        );
        let mut groups = vec![0];
        for group in footer.metadata().row_groups() {
            let rows = u32::try_from(group.num_rows()).context("its footer is corrupt; fetch it again")?;
            groups.push(groups[groups.len() - 1] + u64::from(rows));
        }
        Ok(Self { file, columns: ProjectionMask::roots(footer.parquet_schema(), wanted), groups })
    }

    fn group_of(&self, row: u64) -> usize {
        self.groups.partition_point(|&start| start <= row) - 1
    }

    /// The batch that has `row`. It does not depend on where reading starts, so the same rows count as corrupt.
    fn batch_of(&self, row: u64) -> Range<u64> {
        let group = self.group_of(row);
        let start = row - (row - self.groups[group]) % BATCH;
        start..self.groups[group + 1].min(start + BATCH)
    }
}

/// Decodes consecutive batches of one file.
struct Decoder {
    parquet: Arc<Parquet>,
    footer: ArrowReaderMetadata,
    /// There is none at the start of a row group, and after a failure.
    reader: Option<ParquetRecordBatchReader>,
}

impl Decoder {
    /// A corrupt page spoils the batches that need it, and no others.
    fn decode(&mut self, rows: Range<u64>) -> Result<Vec<Row>> {
        let (group, len) = (self.parquet.group_of(rows.start), (rows.end - rows.start) as usize);
        let offset = (rows.start - self.parquet.groups[group]) as usize;
        let batch = guard(|| {
            let mut reader = match self.reader.take().filter(|_| offset > 0) {
                Some(reader) => reader,
                None => ParquetRecordBatchReaderBuilder::new_with_metadata(
                    self.parquet.file.open()?,
                    self.footer.clone(),
                )
                .with_projection(self.parquet.columns.clone())
                .with_row_groups(vec![group])
                .with_offset(offset)
                .with_batch_size(BATCH as usize)
                .build()?,
            };
            let batch = reader.next().transpose()?.filter(|batch| batch.num_rows() == len);
            let batch = batch.context("the row group has fewer rows than the footer says")?;
            self.reader = Some(reader);
            Ok(Arc::new(batch))
        });
        match batch {
            Ok(batch) => Ok((0..len).map(|index| Row::Arrow(batch.clone(), index)).collect()),
            // A failure to read is no fault of the rows. The reader passes it on only as text.
            Err(cause) if cause.is::<io::Error>() || format!("{cause:#}").contains("(os error ") => {
                Err(cause)
            }
            Err(cause) => Ok(vec![Row::Corrupt(format!("its page is corrupt: {cause:#}").into()); len]),
        }
    }
}

impl Format for Parquet {
    fn file(&self) -> &DataFile {
        &self.file
    }

    fn size(&self) -> u64 {
        self.groups[self.groups.len() - 1]
    }

    fn blocks(&self, part: Range<u64>) -> Vec<Range<u64>> {
        cut_at(part, self.groups.iter().copied().step_by(self.groups.len().div_ceil(MOST_BLOCKS)))
    }

    fn read(self: Arc<Self>, block: Range<u64>, from: u64) -> Result<Items<(u64, Row)>> {
        let footer = ArrowReaderMetadata::load(&self.file.open()?, Default::default())?;
        let (mut decoder, wanted) =
            (Decoder { parquet: self.clone(), footer, reader: None }, from..block.end);
        let batch_at = move |row: u64| (row < block.end).then(|| self.batch_of(row));
        let batches = std::iter::successors(batch_at(from), move |batch| batch_at(batch.end));
        Ok(Box::new(batches.flat_map(move |batch| match decoder.decode(batch.clone()) {
            Ok(rows) => batch.zip(rows).filter(|(place, _)| wanted.contains(place)).map(Ok).collect(),
            Err(cause) => vec![Err(cause)],
        })))
    }

    /// A block is decoded when it is first needed.
    fn index(self: Arc<Self>) -> Result<(usize, Load)> {
        let len = self.size() as usize;
        let blocks = Vec::from_iter(
            self.blocks(0..self.size()).into_iter().map(|it| (it, Mutex::new(Vec::<(u64, Row)>::new()))),
        );
        let load = move |index: usize| {
            let (block, rows) = &blocks[blocks.partition_point(|(block, _)| block.end <= index as u64)];
            let mut rows = rows.lock().unwrap_or_else(PoisonError::into_inner);
            if rows.is_empty() {
                // As an `io::Error`, so that it is never taken for a corrupt row.
                let read = self.clone().read(block.clone(), block.start).and_then(Iterator::collect);
                *rows = read.map_err(io::Error::other)?;
            }
            Ok(rows[index - block.start as usize].clone())
        };
        Ok((len, Box::new(load)))
    }

    fn describe(&self, place: u64) -> String {
        format!("row {}", place + 1)
    }
}
