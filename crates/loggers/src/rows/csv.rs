//! `metrics.csv`.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::Result;

use super::csv_reader::Reader;
use super::{Format, Row, RowFile, Rows, impl_logger};

/// Writes `metrics.csv`: `step`, `epoch` and a column for each metric, with one row for each step.
///
/// Rows reach the file within about a second. A name that first appears late replaces the file
/// atomically, so follow it with `tail -F`.
///
/// A name that does not start with a letter or `_`, or is `step` or `epoch`, gets a leading `'` in the
/// header. Control characters, `\`, `;` and a trailing space are escaped as in a Rust string.
#[derive(Debug, Default)]
pub struct CsvLogger {
    file: Option<RowFile<Columns>>,
}

impl_logger!(CsvLogger, "metrics.csv");

/// The columns after `step` and `epoch`.
#[derive(Debug, Default)]
struct Columns {
    titles: Vec<String>,
    by_title: HashMap<String, usize>,
    by_metric: HashMap<String, usize>,
}

impl Columns {
    fn titled(&mut self, title: String) -> usize {
        *self.by_title.entry(title).or_insert_with_key(|title| {
            self.titles.push(title.clone());
            self.titles.len() - 1
        })
    }
}

impl Format for Columns {
    type Key = usize;

    fn key(&mut self, name: &str) -> usize {
        if let Some(&column) = self.by_metric.get(name) {
            return column;
        }
        let column = self.titled(title(name));
        self.by_metric.insert(name.to_owned(), column);
        column
    }

    fn header_columns(&self) -> usize {
        self.titles.len()
    }

    fn read(&mut self, file: File, path: &Path) -> Result<Rows<usize>> {
        // Some spreadsheets drop the leading `'` when they save.
        let restored =
            |title: &str| if title.starts_with('\'') { title.into() } else { with_text_prefix(title.into()) };
        Ok(Box::new(Reader::new(file, path, |title| self.titled(restored(title)))?))
    }

    fn header(&self) -> Result<Vec<u8>> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(["step", "epoch"].into_iter().chain(self.titles.iter().map(String::as_str)))?;
        Ok(writer.into_inner()?)
    }

    fn line(&self, row: &Row<usize>) -> Result<Vec<u8>> {
        let mut cells = vec![None; self.titles.len()];
        for &(column, value) in &row.values {
            cells[column] = Some(value);
        }
        let mut line = Vec::with_capacity(24 * (cells.len() + 1));
        write!(line, "{},{}", row.at.step, row.at.epoch)?;
        for cell in cells {
            line.push(b',');
            // `Debug` is the shortest exact form, with an exponent where that helps.
            cell.map_or(Ok(()), |value| write!(line, "{value:?}"))?;
        }
        line.push(b'\n');
        Ok(line)
    }
}

/// A metric's header cell. No two names share one, and the header stays on one line.
fn title(name: &str) -> String {
    let mut title = String::new();
    for (index, letter) in name.char_indices() {
        match letter {
            _ if letter == '\\' || letter.is_control() => title.extend(letter.escape_default()),
            // Where lists use semicolons, a spreadsheet starts a new cell at one despite the quotes.
            ';' => title.extend(letter.escape_unicode()),
            _ if index >= name.trim_end().len() => title.extend(letter.escape_unicode()),
            _ => title.push(letter),
        }
    }
    with_text_prefix(title)
}

/// Keeps a spreadsheet from reading a title as a formula, a number or a date.
fn with_text_prefix(title: String) -> String {
    let is_word = title.starts_with(|first: char| first.is_alphabetic() || first == '_');
    if is_word && title != "step" && title != "epoch" { title } else { format!("'{title}") }
}
