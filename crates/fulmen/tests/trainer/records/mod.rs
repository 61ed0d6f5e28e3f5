//! JSON Lines and Parquet files, by index and as streams.

mod json_lines;
#[cfg(feature = "parquet")]
mod parquet;

use std::path::Path;

use fulmen::Error;
use fulmen::files::Records;
use fulmen::prelude::*;
use serde::Deserialize;

use crate::resume::continuing;
use crate::subsets::items_of;
use crate::support::*;

#[derive(Deserialize)]
struct Numbered {
    id: usize,
}

fn ids(rows: Source<Numbered>) -> Source<usize> {
    rows.transform(|row, _| Ok(row.id))
}

fn sorted(mut items: Vec<usize>) -> Vec<usize> {
    items.sort_unstable();
    items
}

/// `records` has the ids up to `count`, in order.
fn assert_reads_each_row_once(records: &Records<Numbered>, count: usize) -> Result<()> {
    let all = Vec::from_iter(0..count);
    assert_eq!(items_of(ids(records.source()?))?, all);
    assert_eq!(items_of(ids(records.stream(1).source()?))?, all);
    for (partitions, buffer) in [(2, 0), (3, 50), (7, 1), (16, 10_000)] {
        assert_eq!(
            sorted(items_of(ids(records.stream(partitions).shuffle_buffer(buffer).source()?))?),
            all,
            "{partitions} partitions"
        );
    }
    Ok(())
}

/// What a run in `dir` trains on, up to so many `steps`.
fn trained_on(records: &Records<Numbered>, dir: &Path, steps: u64) -> Result<Vec<Batch>, Error> {
    let loader = ids(records.stream(2).shuffle_buffer(40).source()?)
        .collate(|items, _| items)
        .batch_size(50)
        .num_workers(1);
    Ok(continuing(dir).max_steps(steps).build()?.fit(steady(), loader)?.task.slices())
}

/// `records` has 600 rows.
fn assert_shuffles_and_resumes(records: &Records<Numbered>) -> Result<()> {
    let root = tempfile::tempdir()?;
    let unbroken = trained_on(records, &root.path().join("unbroken"), 36)?;
    let rows = unbroken.concat();
    let (first, second) = (&rows[..600], &rows[600..1200]);
    assert!(first != second && sorted(first.to_vec()) == sorted(second.to_vec()));
    let neighbours = first.windows(3).filter(|it| it[0] + 1 == it[2] || it[2] + 1 == it[0]).count();
    assert!(neighbours < 120, "{neighbours} rows follow their neighbours in their partition");

    let mut resumed = Vec::new();
    for steps in 1..=36 {
        resumed.extend(trained_on(records, &root.path().join("cut"), steps)?);
    }
    assert_eq!(resumed, unbroken);
    Ok(())
}
