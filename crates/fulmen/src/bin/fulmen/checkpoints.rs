//! `fulmen inspect`, `verify` and `export`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fulmen::checkpoint::Checkpoint;
use fulmen::internal::refuse;

pub(crate) fn inspect(path: &Path, out: &mut dyn Write) -> Result<()> {
    let checkpoint = Checkpoint::open(path)?;
    let progress = checkpoint.progress();
    let mut holds = if checkpoint.is_resumable() { "the whole run" } else { "weights only" }.to_owned();
    if let omitted @ 1.. = checkpoint.omitted_weights().len() {
        holds += &format!(", less {omitted} frozen tensors");
    }
    let run = [
        ("holds", holds),
        ("step", progress.global_step().to_string()),
        ("epoch", progress.epoch().to_string()),
        ("time", format!("{:.1?}", progress.elapsed())),
        ("items", progress.items().to_string()),
    ];
    let counters = progress.counters().map(|(name, total)| (name, total.to_string()));
    section(out, "Run", run.into_iter().chain(counters))?;
    let metrics = checkpoint.metrics().into_iter().flat_map(|metrics| metrics.iter());
    section(out, "Metrics", metrics.map(|(name, value)| (name, (value as f32).to_string())))?;

    let tensors = checkpoint.into_weights()?;
    let elements: usize = tensors.iter().map(|tensor| tensor.shape.num_elements()).sum();
    let rows = tensors
        .iter()
        .map(|tensor| (tensor.name.as_str(), format!("{} {:?}", tensor.dtype.name(), tensor.shape.to_vec())));
    section(out, &format!("Tensors, with {elements} elements"), rows)
}

/// Names are escaped, because they come from the file and may hold a terminal's control codes.
fn section<'a>(
    out: &mut dyn Write,
    title: &str,
    rows: impl Iterator<Item = (&'a str, String)>,
) -> Result<()> {
    let rows: Vec<_> = rows.map(|(name, value)| (name.escape_debug().to_string(), value)).collect();
    let Some(width) = rows.iter().map(|(name, _)| name.chars().count().min(60)).max() else { return Ok(()) };
    writeln!(out, "{title}")?;
    Ok(rows.iter().try_for_each(|(name, value)| writeln!(out, "  {name:width$}  {value}"))?)
}

pub(crate) fn verify(paths: &[PathBuf], out: &mut dyn Write) -> Result<()> {
    let mut refusals = Vec::new();
    for path in paths {
        match Checkpoint::open(path).and_then(Checkpoint::into_weights) {
            // A failed write is ignored, because the exit status carries the result.
            Ok(_) => _ = writeln!(out, "{}: whole", path.display()),
            Err(refusal) => refusals.push(refusal.to_string()),
        }
    }
    ensure!(refusals.is_empty(), "{}", refusals.join("\nerror: "));
    Ok(())
}

pub(crate) fn export(checkpoint: &Path, output: &Path) -> Result<()> {
    if output.exists() {
        refuse!("{} exists; remove it, or name a new file", output.display());
    }
    Ok(Checkpoint::open(checkpoint)?.export_for_pytorch(output)?)
}
