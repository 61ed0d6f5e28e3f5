//! Cuts delimited text into rows of cells, and reads cells as numbers.

use anyhow::{Result, bail};
use csv::{ReaderBuilder, StringRecord, Trim};
use unicode_normalization::UnicodeNormalization;

/// On a tie the earlier one wins, so that `1,5;2` has two cells.
const DELIMITERS: [u8; 5] = *b"\t;,| ";
/// The rows that decide the delimiter and the table's width.
pub(super) const SAMPLE: usize = 64;

/// A row with something in it. Empty cells at its end are dropped.
pub(super) struct Row {
    pub(super) line: usize,
    pub(super) cells: StringRecord,
}

pub(super) fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
    // Reading a `str` with any number of cells to a row cannot fail.
    let records = builder.from_reader(text.as_bytes()).into_records().map_while(Result::ok);
    records.filter_map(move |mut cells| {
        // The reader's position is before the empty lines that it skipped.
        let start = cells.position()?;
        let skipped = text.as_bytes()[start.byte() as usize..].iter().take_while(|&&byte| byte == b'\n');
        let line = start.line() as usize + skipped.count();
        let last_filled = (0..cells.len()).rfind(|&index| !cells[index].is_empty())?;
        cells.truncate(last_filled + 1);
        Some(Row { line, cells })
    })
}

/// The delimiter that uncovers the most numbers, or failing that splits the most rows.
pub(super) fn delimiter(text: &str) -> u8 {
    let score = |&delimiter: &u8| {
        let split = rows(text, delimiter).take(SAMPLE).filter(|row| row.cells.len() > 1);
        let numbers: Vec<_> = split.map(|row| row.cells.iter().filter_map(number).count()).collect();
        (numbers.iter().sum::<usize>(), numbers.len())
    };
    DELIMITERS.into_iter().rev().max_by_key(score).unwrap_or(b',')
}

/// A finite number, with a decimal point or a decimal comma.
pub(super) fn number(cell: &str) -> Option<f64> {
    let parsed = cell.parse().or_else(|_| cell.replace(',', ".").replace('−', "-").parse());
    parsed.ok().filter(|number: &f64| number.is_finite())
}

/// Watches a file's numbers for thousands separators, which would pass for decimal marks.
#[derive(Default)]
pub(super) struct Marks {
    first_point: Option<String>,
    first_comma: Option<String>,
    has_decimal_comma: bool,
}

impl Marks {
    pub(super) fn note(&mut self, cell: &str, line: usize) {
        let place = || format!("`{cell}` on line {line}");
        if let Some((whole, fraction)) = cell.split_once(',') {
            self.first_comma.get_or_insert_with(place);
            self.has_decimal_comma |= fraction.len() != 3 || whole.trim_start_matches('-') == "0";
        } else if cell.contains('.') {
            self.first_point.get_or_insert_with(place);
        }
    }

    pub(super) fn check(self, delimiter: u8) -> Result<()> {
        const FIX: &str = "save it with one decimal mark and no thousands separators";
        match (self.first_comma, self.first_point) {
            (Some(comma), Some(point)) => bail!("{comma} has a comma, but {point} has a point; {FIX}"),
            (Some(comma), None) if delimiter != b';' && !self.has_decimal_comma => {
                bail!("the comma of {comma} may mark decimals or thousands; {FIX}")
            }
            _ => Ok(()),
        }
    }
}

/// Text with one kind of space, and one of Unicode's ways to write an accent.
pub(super) fn spelling(cell: &str) -> String {
    cell.split_whitespace().collect::<Vec<_>>().join(" ").nfc().collect()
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
