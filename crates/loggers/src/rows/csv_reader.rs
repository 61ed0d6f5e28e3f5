//! Reads `metrics.csv` back, also after a kill has cut it short or a spreadsheet has saved it.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::Result;
use csv::{ByteRecord, ReaderBuilder, Trim};
use fulmen_core::logger::Stamp;

use super::{Row, refusal};
use crate::files::cannot;

/// What the logger's numbers are made of, and the zeros that a power cut can leave in their place.
const NUMBER_BYTES: &[u8] = b"0123456789.-einfNa\0";

pub(super) struct Reader {
    path: PathBuf,
    records: csv::Reader<BufReader<File>>,
    delimiter: u8,
    /// The file's length, if its last line has no ending.
    unterminated_length: Option<u64>,
    /// The key of each column after `step` and `epoch`.
    keys: Vec<usize>,
}

impl Reader {
    /// Reads the header, and asks `key_of` about each metric's title.
    pub(super) fn new(mut file: File, path: &Path, mut key_of: impl FnMut(&str) -> usize) -> Result<Self> {
        let unterminated_length = unterminated_length(&mut file).map_err(cannot("read", path))?;
        let mut file = BufReader::new(file);
        let delimiter = find_delimiter(file.fill_buf().map_err(cannot("read", path))?).unwrap_or(b',');
        let mut builder = ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
        let records = builder.from_reader(file);
        let mut reader =
            Self { path: path.to_owned(), records, delimiter, unterminated_length, keys: Vec::new() };

        let Some((line, header)) = reader.next_record()? else { return Ok(reader) };
        let refuse = |cause: &str| refusal(path, line, cause);
        let titles: Result<Vec<_>, _> = header.iter().map(str::from_utf8).collect();
        let titles = titles.ok().filter(|_| !header.as_slice().contains(&0));
        let mut titles = titles.ok_or_else(|| refuse("the header is not UTF-8 text"))?;
        while titles.pop_if(|title| title.is_empty()).is_some() {}
        let ["step", "epoch", metrics @ ..] = titles.as_slice() else {
            return Err(refuse("the header must come first, and start with `step` and `epoch`"));
        };
        let mut seen = HashSet::new();
        for title in metrics {
            if title.is_empty() {
                return Err(refuse("a column has no title"));
            }
            let key = key_of(title);
            if !seen.insert(key) {
                return Err(refuse(&format!("two columns have the title {title:?}")));
            }
            reader.keys.push(key);
        }
        Ok(reader)
    }

    /// The next record that is not blank, and its line.
    fn next_record(&mut self) -> Result<Option<(u64, ByteRecord)>> {
        let mut record = ByteRecord::new();
        while self.records.read_byte_record(&mut record).map_err(|e| cannot("read", &self.path)(e.into()))? {
            if !record.as_slice().is_empty() {
                return Ok(Some((record.position().map_or(1, csv::Position::line), record)));
            }
        }
        Ok(None)
    }

    fn next_row(&mut self) -> Result<Option<(u64, Row<usize>)>> {
        let Some((line, record)) = self.next_record()? else { return Ok(None) };
        let row = self.parse(&record);
        // Some programs save with no last line ending, so a complete last row is kept. If a kill cut only its
        // last digits, the row is newer than every checkpoint, and the rewind drops it.
        let is_unterminated = self.unterminated_length == Some(self.records.position().byte());
        let is_partial = row.is_err() || record.len() < self.keys.len() + 2;
        if is_unterminated && is_partial && record.as_slice().iter().all(|byte| NUMBER_BYTES.contains(byte)) {
            tracing::warn!("{}: dropping line {line}, which is cut short", self.path.display());
            return Ok(None);
        }
        row.map(|row| Some((line, row))).map_err(|cause| refusal(&self.path, line, cause))
    }

    fn parse(&self, record: &ByteRecord) -> Result<Row<usize>, String> {
        let count = |column: usize, what: &str| {
            let cell = String::from_utf8_lossy(record.get(column).unwrap_or_default());
            let whole = cell.strip_suffix(".0").unwrap_or(&cell);
            whole.parse().map_err(|_| format!("the {what} {cell:.40?} is not a whole number"))
        };
        let at = Stamp::new(count(0, "step")?, count(1, "epoch")?);
        let mut values = Vec::new();
        for (index, cell) in record.iter().skip(2).enumerate().filter(|(_, cell)| !cell.is_empty()) {
            let cell = String::from_utf8_lossy(cell);
            let fault = |what| format!("{cell:.40?} in column {} {what}", index + 3);
            let key = self.keys.get(index).ok_or_else(|| fault("has no title above it"))?;
            // Spreadsheets separate with semicolons where the decimal mark is a comma.
            let value = if self.delimiter == b';' { cell.replace(',', ".").parse() } else { cell.parse() };
            values.push((*key, value.map_err(|_| fault("is not a plain number"))?));
        }
        Ok(Row { at, values })
    }
}

impl Iterator for Reader {
    type Item = Result<(u64, Row<usize>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_row().transpose()
    }
}

/// The first title is always `step`, so the delimiter needs no detection: it is the mark after that.
fn find_delimiter(start: &[u8]) -> Option<u8> {
    let text = String::from_utf8_lossy(start);
    let mark = text.split_once("step")?.1.trim_start_matches(['"', ' ']).bytes().next()?;
    (mark == b'\t' || mark.is_ascii_punctuation()).then_some(mark)
}

fn unterminated_length(file: &mut File) -> io::Result<Option<u64>> {
    let length = file.metadata()?.len();
    let mut last = [b'\n'];
    if length > 0 {
        file.seek(SeekFrom::End(-1))?;
        file.read_exact(&mut last)?;
        file.rewind()?;
    }
    Ok((!b"\r\n".contains(&last[0])).then_some(length))
}
