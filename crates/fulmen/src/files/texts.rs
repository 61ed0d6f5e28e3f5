//! A CSV file of texts, with one label to a row.

use anyhow::{Context, Result, bail, ensure};

use super::cells::{self, Row, SAMPLE, shown};
use super::classes::Classes;
use super::columns::{INDEX_NAMES, LABEL_NAMES, header_key};
use super::features::missing_label_remedy;
use super::header;
use super::settings::{Dropped, FILL_OR_DROP, Settings};

const TEXT_NAMES: [&str; 3] = ["text", "sentence", "review"];
/// Spaces are no delimiter here, since texts are full of them.
const DELIMITERS: [u8; 4] = *b",;\t|";

/// The labelled texts of a [`Csv`](super::Csv) file.
#[derive(Clone, Debug, PartialEq)]
pub struct Texts {
    texts: Vec<String>,
    labels: Vec<usize>,
    classes: Vec<String>,
}

impl Texts {
    /// Each text, and the index of its class. There is at least one.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = (&str, usize)> {
        self.texts.iter().map(String::as_str).zip(self.labels.iter().copied())
    }

    /// What the labels stand for: numbers by value, and then texts. There are up to 10,000.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    pub(super) fn read(file: &str, content: &str, column: Option<&str>, settings: &Settings) -> Result<Self> {
        let content = &settings.prepare(content)?;
        let layout = Layout::find(content, column, settings)?;
        let Layout { delimiter, ref first, text, label, .. } = layout;
        let (mut texts, mut classes, mut dropped) = (Vec::new(), Classes::new(delimiter), Dropped::default());
        let (mut above, mut multiline) = (Vec::new(), Vec::new());
        for row in cells::rows(content, delimiter) {
            let line = row.line;
            row.check()?;
            if line < first.line || (line == first.line && layout.has_header) {
                above.push(row);
                continue;
            }
            layout.check(&row)?;
            // `NA` and `null` are texts like any other.
            let used = if row.cell(text).is_empty() { text } else { label };
            if dropped.drops(&row, &[used], settings) {
                continue;
            }
            ensure!(!row.cell(text).is_empty(), "line {line} has no text; {FILL_OR_DROP}");
            let cell = row.cell(label);
            ensure!(
                !settings.is_missing(cell),
                "line {line}: expected a label, found {}; {}",
                shown(cell),
                missing_label_remedy(cell)
            );
            classes.push(cell, line).with_context(|| format!("line {line}"))?;
            texts.push(row.cell(text).to_owned());
            if row.raw.contains('\n') {
                multiline.push(Row { cells: Vec::new(), ..row });
            }
        }
        dropped.report(file, texts.len())?;
        if settings.header.is_none() {
            layout.check_header(&above, column, &classes)?;
        }
        let is_row = |cells: &[&str]| cells.len() == first.cells.len() && classes.contains(cells[label]);
        if let Some(joined) = multiline.iter().find_map(|row| row.joined_rows(delimiter, is_row)) {
            tracing::warn!("{file}: {joined}");
        }
        let (labels, classes) = classes.finish(file)?;
        tracing::info!("read {} texts, with {} classes", texts.len(), classes.len());
        Ok(Self { texts, labels, classes })
    }
}

/// Where a file keeps its texts and its labels.
struct Layout<'a> {
    delimiter: u8,
    /// The header, or else the first row.
    first: Row<'a>,
    has_header: bool,
    text: usize,
    label: usize,
}

impl<'a> Layout<'a> {
    fn find(content: &'a str, text: Option<&str>, settings: &Settings) -> Result<Self> {
        let delimiters = settings.delimiter()?.map_or(DELIMITERS.to_vec(), |delimiter| vec![delimiter]);
        let (name, has_header) = (settings.label.as_deref(), settings.header != Some(false));
        let names = name.map_or(LABEL_NAMES.to_vec(), |name| vec![name]);
        let depth = match settings.header {
            None => SAMPLE,
            Some(has_header) => usize::from(has_header),
        };
        let under = |&delimiter: &u8| {
            let mut rows = cells::rows(content, delimiter).take(depth).filter(|row| row.cells.len() > 1);
            rows.find_map(|row| named(&row, &names).map(|column| (delimiter, row, column)))
        };
        let (delimiter, first, label) = match delimiters
            .iter()
            .filter_map(under)
            .min_by_key(|(_, row, _)| row.line)
        {
            Some(found) => found,
            None if settings.header.is_some() => by_position(content, &delimiters, name)?,
            None => {
                delimiters
                    .iter()
                    .filter_map(|&each| cells::rows(content, each).next())
                    .try_for_each(|row| row.check())?;
                bail!(
                    "no column is headed `{}`, and its first line is {}; add a header, name the label column, or \
                     set `header` or `delimiter`",
                    names.join("` or `"),
                    shown(content.trim_start().lines().next().unwrap_or_default())
                )
            }
        };
        let text = find_text_column(&first, has_header, text, label)?;
        Ok(Self { delimiter, first, has_header, text, label })
    }

    fn check(&self, row: &Row) -> Result<()> {
        let (line, found, width) = (row.line, row.cells.len(), self.first.cells.len());
        ensure!(
            row.syntax_error.is_none(),
            "line {line} has a quote that is not closed where its cell ends; write a quote within a text as \"\""
        );
        ensure!(
            found <= width,
            "line {line} has {found} cells, but line {} has {width}; put a text that holds a {:?} in quotes",
            self.first.line,
            char::from(self.delimiter)
        );
        ensure!(
            row.written > self.text.max(self.label),
            "line {line} ends after {} of {width} cells; put a text that holds a line break in quotes, or leave \
             out the line with `skip_line`",
            row.written
        );
        if self.has_header { header::check_not_repeated(&self.first, row) } else { Ok(()) }
    }

    /// Refuses a doubtful header. A row whose class is called `target` looks like a header, and the rows
    /// `above` it then look like titles.
    fn check_header(&self, above: &[Row], text: Option<&str>, classes: &Classes) -> Result<()> {
        let names_texts = named(&self.first, &text.map_or(TEXT_NAMES.to_vec(), |name| vec![name])).is_some();
        match above.iter().find(|row| classes.contains(row.cell(self.label))) {
            Some(row) if row.line < self.first.line && names_texts => bail!(
                "line {} may be a row, but is above the header; move it, or leave it out with `skip_line`",
                row.line
            ),
            Some(row) if !names_texts => bail!(header::ambiguity_message(row)),
            _ => Ok(()),
        }
    }
}

fn named(header: &Row, names: &[&str]) -> Option<usize> {
    let cells: Vec<_> = header.iter().map(header_key).collect();
    names.iter().map(|name| header_key(name)).find_map(|name| cells.iter().position(|cell| *cell == name))
}

/// The column that a number from 1 stands for.
fn numbered(row: &Row, name: &str) -> Option<usize> {
    name.parse().ok().filter(|column| (1..=row.cells.len()).contains(column)).map(|column: usize| column - 1)
}

/// Finds the delimiter, the first row and the label column when there is no header name to look for. The
/// delimiter is the one that gives the most rows the first row's width. Tabs and bars win a tie, because they
/// are rare in texts.
fn by_position<'a>(content: &'a str, delimiters: &[u8], label: Option<&str>) -> Result<(u8, Row<'a>, usize)> {
    let under = |&delimiter: &u8| {
        let mut rows = cells::rows(content, delimiter).take(SAMPLE);
        let first = rows.next().filter(|row| row.cells.len() > 1)?;
        Some((rows.filter(|row| row.cells.len() == first.cells.len()).count(), delimiter, first))
    };
    let best = delimiters.iter().filter_map(under).max_by_key(|&(alike, ..)| alike);
    let (_, delimiter, first) =
        best.context("its first row has only one cell; set `delimiter` or `skip_rows`")?;
    let width = first.cells.len();
    let column = label.map_or(Ok(width - 1), |name| {
        numbered(&first, name)
            .with_context(|| format!("it has no column `{name}`; give a number from 1 to {width}"))
    })?;
    Ok((delimiter, first, column))
}

fn find_text_column(first: &Row, has_header: bool, name: Option<&str>, label: usize) -> Result<usize> {
    let is_index = |column: usize| {
        has_header && column == 0 && INDEX_NAMES.contains(&header_key(first.cell(0)).as_str())
    };
    let others: Vec<_> =
        (0..first.cells.len()).filter(|&column| column != label && !is_index(column)).collect();
    let chosen = named(first, &name.map_or(TEXT_NAMES.to_vec(), |name| vec![name])).filter(|_| has_header);
    let chosen = chosen.or_else(|| numbered(first, name?));
    match (chosen.filter(|&column| column != label), name, &others[..]) {
        (Some(column), ..) | (None, None, &[column]) => Ok(column),
        _ => {
            let title = |&column: &usize| {
                if has_header { shown(first.cell(column)) } else { (column + 1).to_string() }
            };
            bail!(
                "it has no column of texts headed `{}`; name one of {}",
                name.unwrap_or("text"),
                Vec::from_iter(others.iter().map(title)).join(", ")
            )
        }
    }
}
