//! Reads a CSV file's rows as numbers, with one label each.

use anyhow::{Context, Result, bail, ensure};

use super::cells::{self, Row, SAMPLE, shown};
use super::classes::Classes;
use super::columns::Columns;
use super::header;
use super::numbers::{DecimalMarks, number};
use super::settings::{Dropped, FILL_OR_DROP, Settings};
use super::totals::Totals;

/// The rows of a file. Their labels are in either `classes` or `targets`.
pub(super) struct Features {
    pub(super) values: Vec<f32>,
    pub(super) classes: Classes,
    pub(super) targets: Vec<f32>,
    /// The label column, for messages.
    pub(super) column: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Labels {
    Classes,
    Numbers,
}

struct Reader<'a> {
    file: &'a str,
    settings: &'a Settings,
    delimiter: u8,
    columns: Columns,
    marks: DecimalMarks,
    labels: Labels,
    rows: Features,
}

pub(super) fn read(file: &str, text: &str, settings: &Settings, labels: Labels) -> Result<Features> {
    let text = &settings.prepare(text)?;
    let delimiter = settings.delimiter()?.unwrap_or_else(|| cells::delimiter(text));
    let mut rest = cells::rows(text, delimiter);
    let (title, first) = first_row(&mut rest, widest(text, delimiter)?, settings)?;
    let columns = Columns::new(&first, settings)?;
    let (classes, column) = (Classes::new(delimiter), columns.name(columns.label));
    let rows = Features { values: Vec::new(), classes, targets: Vec::new(), column };
    let mut reader =
        Reader { file, settings, delimiter, columns, marks: DecimalMarks::default(), labels, rows };
    let is_first_kept = reader.push_all(&first, rest)?;
    if settings.header.is_none() {
        reader.check_start(title.as_ref(), &first, is_first_kept)?;
    }
    let Reader { columns, marks, rows, .. } = reader;
    marks.check(file, delimiter)?;
    if let Some(second) = columns.second_label().map(|column| columns.name(column)) {
        tracing::warn!(
            "{file}: {second} has the labels' header, and is read as a feature; ignore it if it is none"
        );
    }
    Ok(rows)
}

impl Reader<'_> {
    /// Returns whether `first` is the first of the rows that were kept.
    fn push_all<'t>(&mut self, first: &Row<'t>, rest: impl Iterator<Item = Row<'t>>) -> Result<bool> {
        let has_header = self.columns.has_header();
        let used = [&self.columns.features[..], &[self.columns.label]].concat();
        let (mut dropped, mut totals, mut kept) = (Dropped::default(), Totals::default(), 0);
        let mut is_first_kept = false;
        for row in std::iter::once(first.clone()).chain(rest) {
            row.check()?;
            if let Some(joined) = row.joined_rows(self.delimiter, |cells| self.columns.fit(cells)) {
                bail!(joined);
            }
            let is_first = row.line == first.line;
            if has_header {
                if is_first {
                    continue;
                }
                header::check_not_repeated(first, &row)?;
            }
            self.columns.check_width(&row, self.delimiter)?;
            if !dropped.drops(&row, &used, self.settings) {
                // An empty label is reported first. If an empty column was mistaken for the labels, the real
                // labels would otherwise be reported as bad features.
                let empty_label = Some(self.columns.label).filter(|&label| row.cell(label).is_empty());
                for column in empty_label.into_iter().chain(used.iter().copied()) {
                    let pushed = self.push(row.cell(column), row.line, column, is_first);
                    pushed.with_context(|| format!("line {}, {}", row.line, self.columns.name(column)))?;
                }
                totals.note(&row, kept, &self.columns);
                kept += 1;
                is_first_kept |= is_first;
            }
        }
        dropped.report(self.file, kept)?;
        ensure!(!self.rows.values.is_empty(), "it has labels and no column of features");
        totals.check(&self.rows.values, self.columns.features.len())?;
        Ok(is_first_kept)
    }

    fn push(&mut self, cell: &str, line: usize, column: usize, is_first: bool) -> Result<()> {
        let is_missing = self.settings.is_missing(cell);
        let values = match self.labels {
            _ if column != self.columns.label => &mut self.rows.values,
            Labels::Numbers => &mut self.rows.targets,
            Labels::Classes => {
                ensure!(
                    !is_missing,
                    "expected a label, found {}; {}",
                    shown(cell),
                    missing_label_remedy(cell)
                );
                return self.rows.classes.push(cell, line);
            }
        };
        let value = number(cell).map(|value| value as f32).filter(|value| value.is_finite() && !is_missing);
        let Some(value) = value else {
            let header = if is_first { "set `header` if this line is one, or " } else { "" };
            let remedy = match cell {
                _ if is_missing => FILL_OR_DROP,
                _ if cell.contains(char::is_numeric) && !cell.starts_with('#') => {
                    "write it in plain digits, with no unit or thousands separator"
                }
                _ => "name it with `missing_value` if it marks one, or choose the label column if this is it",
            };
            bail!(
                "expected a finite number, found {}; {header}{remedy}. Otherwise ignore the column, or leave out \
                 the line with `skip_line`",
                shown(cell)
            )
        };
        self.marks.note(cell, line);
        values.push(value);
        Ok(())
    }

    /// Checks the guesses about the header and the titles against the rows below them.
    fn check_start(&self, title: Option<&Row>, first: &Row, is_first_kept: bool) -> Result<()> {
        let classes = &self.rows.classes;
        if self.columns.has_header() {
            return header::check_header_guess(first, &self.columns, classes, self.settings);
        }
        if let Some(title) = title {
            header::check_title_guess(title, &self.columns, classes, self.settings)?;
        }
        if is_first_kept {
            header::check_row_guess(self.file, first, &self.columns, &self.rows.values, classes)?;
        }
        Ok(())
    }
}

pub(super) fn missing_label_remedy(cell: &str) -> String {
    match cell {
        "" => format!("{FILL_OR_DROP}. Otherwise ignore the column, or leave out the line with `skip_line`"),
        _ => format!("{FILL_OR_DROP}. If it is a class, name the file's own marker with `missing_value`"),
    }
}

/// The most cells in a row near the top.
fn widest(text: &str, delimiter: u8) -> Result<usize> {
    let mut sample = cells::rows(text, delimiter).take(SAMPLE);
    sample.try_fold(0, |widest, row| row.check().map(|()| row.cells.len().max(widest)))
}

/// The last title, and the row after it. With an explicit `header` there are no titles.
fn first_row<'t>(
    rows: &mut impl Iterator<Item = Row<'t>>,
    widest: usize,
    settings: &Settings,
) -> Result<(Option<Row<'t>>, Row<'t>)> {
    let mut title = None;
    for row in rows.take_while(|_| widest > 1) {
        row.check()?;
        if settings.header.is_some() || !header::is_title(&row, widest) {
            return Ok((title, row));
        }
        title = Some(row);
    }
    bail!(
        "it has no rows of numbers and a label, parted by commas, semicolons, tabs, bars or spaces; set \
         `delimiter` if it has another"
    )
}
