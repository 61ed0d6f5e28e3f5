//! What a caller says about a CSV file, in place of what would be detected.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};

use super::cells::Row;
use super::numbers::number;

const USUAL_MISSING: [&str; 5] = ["na", "n/a", "#n/a", "nan", "null"];
/// The remedy for a missing value.
pub(super) const FILL_OR_DROP: &str = "fill it in, or set `drop_missing` to drop such rows";

#[derive(Default)]
pub(super) struct Settings {
    pub(super) label: Option<String>,
    pub(super) ignored: Vec<String>,
    pub(super) header: Option<bool>,
    pub(super) delimiter: Option<char>,
    pub(super) skip_rows: usize,
    pub(super) skip_lines: Vec<usize>,
    pub(super) missing_values: Vec<String>,
    pub(super) drop_missing: bool,
}

impl Settings {
    pub(super) fn delimiter(&self) -> Result<Option<u8>> {
        let Some(delimiter) = self.delimiter else { return Ok(None) };
        ensure!(
            delimiter.is_ascii() && !['"', '\n', '\r'].contains(&delimiter),
            "the delimiter {delimiter:?} cannot be used; give an ASCII character that is no quote or line break"
        );
        Ok(Some(delimiter as u8))
    }

    /// The text to cut into rows. Skipped lines are emptied, so that the others keep their numbers.
    pub(super) fn prepare<'a>(&self, text: &'a str) -> Result<Cow<'a, str>> {
        ensure!(!text.trim().is_empty(), "it is empty");
        let mut text = Cow::from(text);
        if self.skip_rows > 0 || !self.skip_lines.is_empty() {
            let lines = text.lines().count();
            if let Some(line) = self.skip_lines.iter().find(|line| !(1..=lines).contains(line)) {
                bail!("it has no line {line}; give `skip_line` a number from 1 to {lines}");
            }
            let is_kept = |line| line > self.skip_rows && !self.skip_lines.contains(&line);
            let kept =
                text.split_inclusive('\n').zip(1..).map(|(row, line)| if is_kept(line) { row } else { "\n" });
            text = kept.collect::<String>().into();
            ensure!(!text.trim().is_empty(), "`skip_rows` and `skip_line` leave none of its {lines} lines");
        }
        if self.delimiter == Some(' ') {
            text = text.replace('\t', " ").into();
        }
        Ok(text)
    }

    pub(super) fn is_missing(&self, cell: &str) -> bool {
        if self.missing_values.is_empty() {
            return cell.is_empty() || USUAL_MISSING.iter().any(|marker| cell.eq_ignore_ascii_case(marker));
        }
        let is_marker = |marker: &String| {
            cell.eq_ignore_ascii_case(marker)
                || number(marker).is_some_and(|value| number(cell) == Some(value))
        };
        cell.is_empty() || self.missing_values.iter().any(is_marker)
    }
}

/// Counts the rows that `drop_missing` leaves out.
#[derive(Default)]
pub(super) struct Dropped {
    rows: usize,
    /// The line and the column of the first missing value.
    first: Option<(usize, usize)>,
}

impl Dropped {
    /// Whether `row` is to be dropped for a value that is missing from `columns`.
    pub(super) fn drops(&mut self, row: &Row, columns: &[usize], settings: &Settings) -> bool {
        if !settings.drop_missing {
            return false;
        }
        let Some(&column) = columns.iter().find(|&&column| settings.is_missing(row.cell(column))) else {
            return false;
        };
        self.rows += 1;
        self.first.get_or_insert((row.line, column + 1));
        true
    }

    pub(super) fn report(&self, file: &str, kept: usize) -> Result<()> {
        let Some((line, column)) = self.first else {
            ensure!(kept > 0, "it has a header and no rows");
            return Ok(());
        };
        ensure!(
            kept > 0,
            "every row has a missing value, from line {line}, column {column}; fill them in or ignore the column"
        );
        let all = kept + self.rows;
        tracing::warn!("{file}: dropped {} of {all} rows for a missing value, from line {line}", self.rows);
        Ok(())
    }
}
