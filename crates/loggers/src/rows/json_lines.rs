//! `metrics.jsonl`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::iter;
use std::path::Path;

use anyhow::{Context, Result};
use fulmen_core::logger::Stamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Format, Row, RowFile, Rows, impl_logger, refusal};
use crate::encode::json_number;
use crate::files::cannot;

/// Writes `metrics.jsonl`, with one line for each step: `{"step":1,"epoch":0,"metrics":{"loss":0.5}}`.
///
/// Lines reach the file within about a second. Values that are not finite are the strings `"NaN"`,
/// `"Infinity"` and `"-Infinity"`, so every line is valid JSON.
#[derive(Debug, Default)]
pub struct JsonLinesLogger {
    file: Option<RowFile<JsonLines>>,
}

impl_logger!(JsonLinesLogger, "metrics.jsonl");

#[derive(Debug, Default)]
struct JsonLines;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Line<Name: Ord> {
    step: u64,
    epoch: u64,
    metrics: BTreeMap<Name, Value>,
}

impl Format for JsonLines {
    type Key = String;

    fn key(&mut self, name: &str) -> String {
        name.to_owned()
    }

    fn read(&mut self, file: File, path: &Path) -> Result<Rows<String>> {
        let (mut file, path, mut number) = (BufReader::new(file), path.to_owned(), 0);
        let mut next_row = move || loop {
            let mut bytes = Vec::new();
            if file.read_until(b'\n', &mut bytes).map_err(cannot("read", &path))? == 0 {
                return Ok(None);
            }
            number += 1;
            let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
            match parse(text) {
                Ok(row) => return Ok(Some((number, row))),
                Err(_) if text.is_empty() => {}
                Err(_) if !bytes.ends_with(b"\n") && is_cut_short(text) => {
                    tracing::warn!("{}: dropping line {number}, which is cut short", path.display());
                }
                Err(cause) => return Err(refusal(&path, number, format!("{cause:#}"))),
            }
        };
        Ok(Box::new(iter::from_fn(move || next_row().transpose())))
    }

    fn line(&self, row: &Row<String>) -> Result<Vec<u8>> {
        let metrics = row.values.iter().map(|(name, value)| (name, json_number(*value))).collect();
        let mut line = serde_json::to_vec(&Line { step: row.at.step, epoch: row.at.epoch, metrics })?;
        line.push(b'\n');
        Ok(line)
    }
}

/// Whether `text` is the start of a line of the logger's, up to any zeros that a power cut has left.
fn is_cut_short(text: &[u8]) -> bool {
    let written = text.split(|&byte| byte == 0).next().unwrap_or_default();
    let ends_early = |error: anyhow::Error| error.downcast_ref().is_some_and(serde_json::Error::is_eof);
    parse(written).err().is_none_or(ends_early)
}

fn parse(text: &[u8]) -> Result<Row<String>> {
    let line: Line<String> =
        serde_json::from_slice(text).context("expected one step as a line of UTF-8 JSON")?;
    let values = line.metrics.into_iter().map(|(name, value)| {
        let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
        let number = number.with_context(|| format!("the value {value} of {name:?} is not a number"))?;
        Ok((name, number))
    });
    Ok(Row { at: Stamp::new(line.step, line.epoch), values: values.collect::<Result<_>>()? })
}
