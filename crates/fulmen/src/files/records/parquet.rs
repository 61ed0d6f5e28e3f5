//! Parquet. A row's place is its number in the file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use arrow_array::RecordBatch;
use fulmen_core::data::Items;
use fulmen_core::internal::guard;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use serde::de::{self, DeserializeOwned, Visitor};

use super::file::{DataFile, Format, Load, Row, cut_at};

/// Rows that are decoded together. One row may hold a whole image.
const BATCH: u64 = 256;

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
        let footer = guard(|| Ok(ParquetRecordBatchReaderBuilder::try_new(opened)?))
            .context("it is not a whole Parquet file; fetch it again")?;
        let names: Vec<_> = footer.schema().fields().iter().map(|field| field.name().as_str()).collect();
        let mut fields = None;
        _ = T::deserialize(FieldNames(&mut fields));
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

    /// Reads from the row `from` to the end of its group.
    fn reader(&self, file: File, from: u64) -> Result<ParquetRecordBatchReader> {
        let group = self.group_of(from);
        let builder = ParquetRecordBatchReaderBuilder::try_new(file)?.with_projection(self.columns.clone());
        let builder = builder.with_row_groups(vec![group]).with_offset((from - self.groups[group]) as usize);
        Ok(builder.with_batch_size(BATCH as usize).build()?)
    }

    /// Decodes the batch at `start` with the `reader`, which is opened if there is none. A corrupt page spoils the
    /// batches that need it, and no others.
    fn decode(&self, reader: &mut Option<ParquetRecordBatchReader>, start: u64) -> Result<Vec<Row>> {
        let len = (self.groups[self.group_of(start) + 1] - start).min(BATCH) as usize;
        let batch = guard(|| {
            let reader = match &mut *reader {
                Some(reader) => reader,
                none => none.insert(self.reader(self.file.open()?, start)?),
            };
            let batch = reader.next().transpose()?.filter(|batch| batch.num_rows() == len);
            batch.map(Arc::new).context("the row group has fewer rows than the footer says")
        });
        match batch {
            Ok(batch) => Ok((0..len).map(|index| Row::Arrow(batch.clone(), index)).collect()),
            Err(cause) if cause.is::<io::Error>() || is_from_the_system(&cause) => Err(cause),
            Err(cause) => {
                *reader = None;
                Ok(vec![Row::Corrupt(format!("its page is corrupt: {cause:#}").into()); len])
            }
        }
    }
}

/// Whether the file could not be read, which is no fault of its rows. The reader passes that on only as text.
fn is_from_the_system(cause: &anyhow::Error) -> bool {
    format!("{cause:#}").contains("(os error ")
}

impl Format for Parquet {
    fn file(&self) -> &DataFile {
        &self.file
    }

    fn size(&self) -> u64 {
        self.groups[self.groups.len() - 1]
    }

    fn blocks(&self, part: Range<u64>) -> Vec<Range<u64>> {
        cut_at(part, self.groups.iter().copied())
    }

    fn read(self: Arc<Self>, block: Range<u64>, from: u64) -> Result<Items<(u64, Row)>> {
        // Batches start at the same rows wherever reading does, so that the same rows count as corrupt.
        let first = from - (from - self.groups[self.group_of(from)]) % BATCH;
        let (mut reader, wanted) = (None, from..block.end);
        let rows = (first..block.end).step_by(BATCH as usize).flat_map(move |start| {
            match self.decode(&mut reader, start) {
                Ok(rows) => (start..).zip(rows).filter(|(place, _)| wanted.contains(place)).map(Ok).collect(),
                Err(cause) => vec![Err(cause)],
            }
        });
        Ok(Box::new(rows))
    }

    /// A row group is decoded when it is first needed.
    fn index(self: Arc<Self>) -> Result<(usize, Load)> {
        let (len, decoded) =
            (self.size() as usize, Vec::from_iter(self.groups.iter().map(|_| Mutex::new(Vec::new()))));
        let load = move |index: usize| {
            let group = self.group_of(index as u64);
            let (start, end) = (self.groups[group], self.groups[group + 1]);
            let mut rows = decoded[group].lock().unwrap_or_else(PoisonError::into_inner);
            if rows.is_empty() {
                // As an `io::Error`, so that it is never taken for a corrupt row.
                *rows =
                    self.clone().read(start..end, start)?.collect::<Result<_>>().map_err(io::Error::other)?;
            }
            Ok(rows[index - start as usize].clone())
        };
        Ok((len, Box::new(load)))
    }

    fn describe(&self, place: u64) -> String {
        format!("row {}", place + 1)
    }
}

pub(super) fn parse<T: DeserializeOwned>(batch: &RecordBatch, index: usize) -> Result<T> {
    let rows = serde_arrow::Deserializer::from_record_batch(batch).map_err(|error| anyhow!("{error}"))?;
    T::deserialize(rows.get(index).expect("the batch has the row")).map_err(|error| anyhow!("{error}"))
}

/// Notes the fields of a struct that asks to be read.
struct FieldNames<'a>(&'a mut Option<&'static [&'static str]>);

impl<'de> de::Deserializer<'de> for FieldNames<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("there is no value"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = Some(fields);
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
