//! Reads files of texts as a shuffled stream for one epoch, and prints the peak memory as one JSON line.

use std::path::PathBuf;

use burn::module::Param;
use clap::Parser;
use fulmen::files::Records;
use fulmen::prelude::*;
use fulmen_benches::{peak_resident_mib, timed_trainer};

#[derive(Parser)]
struct Args {
    /// JSON Lines or Parquet files whose rows have a `text`
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// How often to list the files
    #[arg(long, default_value_t = 1)]
    repeat_data: usize,
}

#[derive(serde::Deserialize)]
struct Row {
    text: String,
}

/// It has one weight, so that the memory is the stream's.
struct Reader;

impl Task for Reader {
    type Model = Param<Tensor<1>>;
    type Batch = Vec<Row>;

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok(Param::from_data([0.0], device))
    }

    fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::sgd(1.0))
    }

    fn training_step(&self, weight: &Self::Model, rows: Vec<Row>, step: &mut Step) -> Result<Loss> {
        step.count("bytes", rows.iter().map(|row| row.text.len() as u64).sum());
        Ok(weight.val().into())
    }
}

fn main() -> Result<()> {
    let (Args { files, repeat_data }, root) = (Args::parse(), tempfile::tempdir()?);
    let is_parquet = files[0].extension().is_some_and(|extension| extension == "parquet");
    let files = std::iter::repeat_n(&files, repeat_data).flatten();
    let records = if is_parquet { Records::parquet(files) } else { Records::json_lines(files) }?;
    let loader = records.stream(4).shuffle_buffer(10_000).source()?.collate(|rows, _| rows).batch_size(256);
    let progress = timed_trainer(root.path()).max_epochs(1).build()?.fit(Reader, loader)?.progress;
    let (rows, bytes) = (progress.items(), progress.counter("bytes"));
    println!(
        "{}",
        serde_json::json!({ "rows": rows, "text_bytes": bytes, "peak_mib": peak_resident_mib()? })
    );
    Ok(())
}
