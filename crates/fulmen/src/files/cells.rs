//! Cuts delimited text into rows of cells.

use std::borrow::Cow;

use anyhow::{Result, bail};
use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use unicode_normalization::UnicodeNormalization;

use super::numbers::number;

/// On a tie the earlier one wins, so that `1,5;2` has two cells.
const DELIMITERS: [u8; 5] = *b"\t;,| ";
/// The rows that decide the delimiter and the table's width.
pub(super) const SAMPLE: usize = 64;
/// An empty cell takes one byte in a file and 24 in memory.
const MOST_CELLS: usize = 1_000_000;

/// The errors that `csv_core` does not report, from the mildest to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SyntaxError {
    /// A cell goes on after its closing quote, within one line.
    TextAfterQuote,
    /// An unclosed quote swallows the text up to the next quote, or to the end of the file.
    OpenQuote,
    TooManyCells,
}

/// A row that is not blank.
#[derive(Clone)]
pub(super) struct Row<'a> {
    pub(super) line: usize,
    /// The row as the file has it.
    pub(super) raw: &'a str,
    /// Trimmed, and without the empty ones at the end.
    pub(super) cells: Vec<Cow<'a, str>>,
    /// The number of cells, including the empty ones at the end.
    pub(super) written: usize,
    pub(super) syntax_error: Option<SyntaxError>,
}

impl Row<'_> {
    pub(super) fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", AsRef::as_ref)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &str> + Clone {
        self.cells.iter().map(AsRef::as_ref)
    }

    /// Refuses a row whose syntax error may have swallowed the rows after it.
    pub(super) fn check(&self) -> Result<()> {
        let line = self.line;
        match self.syntax_error {
            Some(SyntaxError::TooManyCells) => {
                bail!(
                    "line {line} has more than the limit of {MOST_CELLS} cells; put each row on its own line"
                )
            }
            Some(SyntaxError::OpenQuote) => bail!(
                "line {line} has a quote that is not closed where its cell ends; close its quote, and write a \
                 quote within quotes as \"\""
            ),
            _ => Ok(()),
        }
    }

    /// A message, if a pair of quotes has joined lines that each look like a row. That is valid CSV, but
    /// ditto marks and inch marks cause it by accident.
    pub(super) fn joined_rows(&self, delimiter: u8, is_row: impl Fn(&[&str]) -> bool) -> Option<String> {
        self.raw.find('\n')?;
        let rows = self.raw.lines().filter(|line| {
            let cells =
                line.split(char::from(delimiter)).filter(|cell| delimiter != b' ' || !cell.is_empty());
            is_row(&Vec::from_iter(cells.take(MOST_CELLS).map(|cell| cell.trim_matches([' ', '"']))))
        });
        (rows.count() > 1).then(|| {
            format!(
                "lines {} to {} look like rows, but two quotes join them into one; if those are part of the \
                 text, put each cell in quotes and write a quote within as \"\"",
                self.line,
                self.line + self.raw.matches('\n').count()
            )
        })
    }
}

/// A run of spaces is one delimiter, so that columns may be aligned.
pub(super) fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row<'_>> {
    let parser = ReaderBuilder::new().delimiter(delimiter).build();
    let mut splitter = Splitter { parser, rest: text, line: 1, delimiter, buffer: vec![0; 1 << 16] };
    std::iter::from_fn(move || splitter.row())
        .filter(|row| !row.cells.is_empty() || row.syntax_error.is_some())
}

/// Takes a cell at a time, since `csv::Reader` bounds no row and hides how a cell was quoted.
struct Splitter<'a> {
    parser: Reader,
    rest: &'a str,
    line: usize,
    delimiter: u8,
    buffer: Vec<u8>,
}

impl<'a> Splitter<'a> {
    fn row(&mut self) -> Option<Row<'a>> {
        let start = Some(self.rest.trim_start_matches('\n')).filter(|start| !start.is_empty())?;
        let line = self.line + self.rest.len() - start.len();
        self.rest = start;
        let (mut cells, mut syntax_error, mut is_whole) = (Vec::new(), None, false);
        for _ in 0..MOST_CELLS {
            let (raw, cell, is_last) = self.cell();
            syntax_error = syntax_error.max(raw.strip_prefix('"').and_then(quoting_error));
            if self.delimiter != b' ' || !raw.is_empty() {
                cells.push(cell);
            }
            if is_last {
                is_whole = true;
                break;
            }
        }
        let raw = &start[..start.len() - self.rest.len()];
        self.line = line + raw.matches('\n').count();
        if !is_whole {
            (syntax_error, self.rest) = (Some(SyntaxError::TooManyCells), "");
        }
        let written = cells.len();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        Some(Row { line, raw: raw.trim_end_matches('\n'), cells, written, syntax_error })
    }

    /// The next cell's raw text, its unquoted text, and whether it ends its row.
    fn cell(&mut self) -> (&'a str, Cow<'a, str>, bool) {
        let (is_quoted, mut unquoted, mut end) = (self.rest.starts_with('"'), Vec::new(), 0);
        let is_last = loop {
            let (outcome, read, written) =
                self.parser.read_field(&self.rest.as_bytes()[end..], &mut self.buffer);
            end += read;
            if is_quoted {
                unquoted.extend_from_slice(&self.buffer[..written]);
            }
            match outcome {
                ReadFieldResult::Field { record_end } => break record_end,
                ReadFieldResult::End => break true,
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
            }
        };
        let (raw, rest) = self.rest.split_at(end);
        self.rest = rest;
        let raw = if is_last { raw.trim_end_matches('\n') } else { &raw[..end - 1] };
        let cell = if is_quoted {
            String::from_utf8_lossy(&unquoted).trim().to_owned().into()
        } else {
            raw.trim().into()
        };
        (raw, cell, is_last)
    }
}

fn quoting_error(rest: &str) -> Option<SyntaxError> {
    let has_lone_quote = |text: &str| text.split("\"\"").any(|part| part.contains('"'));
    match rest.trim_end_matches(' ').strip_suffix('"') {
        Some(inside) if !has_lone_quote(inside) => None,
        _ if has_lone_quote(rest) && !rest.contains('\n') => Some(SyntaxError::TextAfterQuote),
        _ => Some(SyntaxError::OpenQuote),
    }
}

/// The delimiter that yields the most numbers, or on a tie splits the most rows.
pub(super) fn delimiter(text: &str) -> u8 {
    let score = |&delimiter: &u8| {
        let is_split = |row: &Row| row.cells.len() > 1 || row.syntax_error == Some(SyntaxError::TooManyCells);
        let split = rows(text, delimiter).take(SAMPLE).filter(is_split);
        let numbers: Vec<_> = split.map(|row| row.iter().filter_map(number).count()).collect();
        (numbers.iter().sum::<usize>(), numbers.len())
    };
    let present = DELIMITERS.into_iter().filter(|&delimiter| text.contains(char::from(delimiter)));
    present.rev().max_by_key(score).unwrap_or(b',')
}

/// The cell in Unicode's NFC form, with each run of white space as one space.
pub(super) fn normalized(cell: &str) -> String {
    cell.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1).nfc().collect()
}

/// A cell for a message: short, and with no control characters.
pub(super) fn shown(cell: &str) -> String {
    const MOST: usize = 40;
    match cell.char_indices().nth(MOST) {
        _ if cell.is_empty() => "nothing".to_owned(),
        Some((end, _)) => format!("`{}…`", cell[..end].escape_debug()),
        None => format!("`{}`", cell.escape_debug()),
    }
}
