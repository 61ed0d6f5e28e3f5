//! JSON Lines. A row's place is the byte at which its line starts, after any decompression.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use flate2::read::MultiGzDecoder;
use fulmen_core::data::Items;
use serde::de::DeserializeOwned;

use super::file::{DataFile, Format, Load, Row, cut_at};
use crate::files::bytes::{self, GZIP_MAGIC, MIB};
use crate::files::cells::shown;

pub(super) const ENDINGS: &[&str] = &[".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz", ".json.gz"];
const BLOCK: u64 = 16 * MIB;
const LONGEST_LINE: u64 = 256 * MIB;
/// A message gives a later line by its byte, since counting the lines before it would take long.
const COUNTS_LINES_UP_TO: u64 = 1024 * MIB;

pub(super) struct JsonLines {
    file: DataFile,
    is_gzipped: bool,
}

impl JsonLines {
    pub(super) fn open(file: DataFile) -> Result<Self> {
        let is_gzipped = bytes::take(&mut file.open().context("cannot open it")?, 2)? == GZIP_MAGIC;
        let lines = Self { file, is_gzipped };
        // Otherwise every line would count as one corrupt row.
        let start = bytes::take(&mut lines.bytes_from(0)?, 16)?;
        let is_utf8 = str::from_utf8(&start).err().is_none_or(|error| error.error_len().is_none());
        ensure!(
            is_utf8 && !start.contains(&0),
            "it is not text in UTF-8; save it as UTF-8, plain or gzipped"
        );
        Ok(lines)
    }

    fn bytes_from(&self, place: u64) -> io::Result<Box<dyn BufRead + Send>> {
        let mut file = self.file.open()?;
        if !self.is_gzipped {
            file.seek(SeekFrom::Start(place))?;
            return Ok(Box::new(BufReader::new(file)));
        }
        let mut input = BufReader::new(MultiGzDecoder::new(file));
        io::copy(&mut input.by_ref().take(place), &mut io::sink())?;
        Ok(Box::new(input))
    }
}

impl Format for JsonLines {
    fn file(&self) -> &DataFile {
        &self.file
    }

    fn size(&self) -> u64 {
        self.file.len
    }

    /// Gzip cannot be entered in the middle, so such a file is one block, of the part that has its centre.
    fn blocks(&self, part: Range<u64>) -> Vec<Range<u64>> {
        if self.is_gzipped {
            return Vec::from_iter(part.contains(&(self.size() / 2)).then_some(0..u64::MAX));
        }
        cut_at(part, (0..self.size()).step_by(BLOCK as usize))
    }

    fn read(self: Arc<Self>, block: Range<u64>, from: u64) -> Result<Items<(u64, Row)>> {
        // The line that the byte before `from` belongs to is an earlier one.
        let mut input = self.bytes_from(from.saturating_sub(1))?;
        let place = if from == 0 { 0 } else { from - 1 + input.skip_until(b'\n')? as u64 };
        let mut lines = Lines { input, place, end: block.end };
        Ok(Box::new(std::iter::from_fn(move || lines.next().transpose())))
    }

    fn index(self: Arc<Self>) -> Result<(usize, Load)> {
        let rows = self.clone().read(0..u64::MAX, 0)?;
        if self.is_gzipped {
            let rows = rows.collect::<Result<Vec<_>>>()?;
            return Ok((rows.len(), Box::new(move |index| Ok(rows[index].clone()))));
        }
        let places = rows.map(|row| Ok(row?.0)).collect::<Result<Vec<_>>>()?;
        let len = places.len();
        let load = move |index: usize| {
            let mut rows = self.clone().read(0..u64::MAX, places[index])?;
            rows.next().unwrap_or_else(|| Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()))
        };
        Ok((len, Box::new(load)))
    }

    fn describe(&self, place: u64) -> String {
        let count = || {
            let (mut before, mut line) = (self.bytes_from(0).ok()?.take(place), 1);
            while before.skip_until(b'\n').ok()? > 0 {
                line += 1;
            }
            Some(format!("line {line}"))
        };
        (place <= COUNTS_LINES_UP_TO).then(count).flatten().unwrap_or(format!("the line at byte {place}"))
    }
}

/// The lines that start before `end`, without the blank ones.
struct Lines {
    input: Box<dyn BufRead + Send>,
    place: u64,
    end: u64,
}

impl Lines {
    fn next(&mut self) -> Result<Option<(u64, Row)>> {
        while self.place < self.end {
            let (start, mut line) = (self.place, Vec::new());
            let failed = || format!("cannot read past byte {start}, so it may be truncated");
            let mut len = self
                .input
                .by_ref()
                .take(LONGEST_LINE + 1)
                .read_until(b'\n', &mut line)
                .with_context(failed)?;
            let is_too_long = len as u64 > LONGEST_LINE;
            if is_too_long && !line.ends_with(b"\n") {
                len += self.input.skip_until(b'\n').with_context(failed)?;
            }
            self.place += len as u64;
            // Concatenated files have a byte-order mark where each part starts.
            let content = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii_end();
            if is_too_long {
                let cause = format!("it is above the limit of {} MiB; {ONE_TO_A_LINE}", LONGEST_LINE / MIB);
                return Ok(Some((start, Row::Corrupt(cause.into()))));
            } else if !content.is_empty() {
                return Ok(Some((start, Row::Line(content.into()))));
            } else if len == 0 {
                break;
            }
        }
        Ok(None)
    }
}

const ONE_TO_A_LINE: &str = "write one valid JSON value on each line, and end it with a line feed";

pub(super) fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    let text = str::from_utf8(line).map_err(|_| anyhow!("it is not UTF-8; save the file as UTF-8"))?;
    serde_json::from_str(text).map_err(|error| {
        // To serde, this line is the first.
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        let rest = text.get(error.column().saturating_sub(1)..).unwrap_or_default();
        if error.is_data() && !text.starts_with("[{") {
            // Keeping track of the field is slow, so only a second attempt does.
            let again =
                serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(text));
            let field =
                again.err().filter(|it| it.path().iter().len() > 0).map(|it| format!(", in `{}`", it.path()));
            anyhow!("{cause}{}", field.unwrap_or_default())
        } else if rest.starts_with("NaN") || rest.starts_with("Infinity") {
            anyhow!("{cause}; JSON has no NaN or Infinity, so write null")
        } else {
            anyhow!("{cause} of {}; {ONE_TO_A_LINE}", shown(text))
        }
    })
}
