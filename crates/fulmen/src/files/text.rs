//! Text in the encodings and line endings that editors and spreadsheets write.

use std::path::Path;

use anyhow::{Result, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use super::bytes::{self, MIB};
use super::in_file;
use crate::Error;

pub(super) const LIMIT: u64 = 256 * MIB;
const SAMPLE: usize = 1 << 20;

/// Reads up to 256 MiB of UTF-8 or UTF-16, with no byte-order mark left and `\n` for every line ending.
///
/// Windows-1252 and other legacy encodings are detected, with a warning.
pub fn read_text(path: impl AsRef<Path>) -> Result<String, Error> {
    read_text_within(path.as_ref(), LIMIT)
}

/// Like [`read_text`], but keeps the line endings, for a model that should see the exact text.
pub fn read_text_unchanged(path: impl AsRef<Path>) -> Result<String, Error> {
    read_with(path.as_ref(), LIMIT, decode_unchanged)
}

pub(crate) fn read_text_within(path: &Path, limit: u64) -> Result<String, Error> {
    read_with(path, limit, decode)
}

fn read_with(path: &Path, limit: u64, decode: fn(&str, Vec<u8>) -> Result<String>) -> Result<String, Error> {
    let name = path.display().to_string();
    let read = || decode(&name, bytes::take_all(&mut bytes::open(path, limit)?, limit)?);
    read().map_err(in_file(&name))
}

fn decode_unchanged(name: &str, bytes: Vec<u8>) -> Result<String> {
    let is_archive = matches!(bytes[..], [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..]);
    ensure!(!is_archive, "it is a workbook, a document or a zip archive; save it as plain text or CSV");
    // A byte-order mark overrides the guess.
    let (text, encoding, is_damaged) = guess(&bytes).decode(&bytes);
    let encoding_name = encoding.name();
    ensure!(!text.contains('\0'), "it holds zero bytes, so it is not UTF-8 or UTF-16 text; save it as UTF-8");
    if is_damaged {
        ensure!(
            encoding == UTF_8,
            "it starts as {encoding_name}, but is truncated or is not text; save it as UTF-8"
        );
        tracing::warn!("{name} is not all UTF-8; reading the other bytes as U+FFFD");
    } else if ![UTF_8, UTF_16LE, UTF_16BE].contains(&encoding) {
        tracing::warn!(
            "{name} is not UTF-8; reading it as {encoding_name}. If that is wrong, save it as UTF-8"
        );
    }
    Ok(text.into_owned())
}

fn guess(bytes: &[u8]) -> &'static Encoding {
    match bytes {
        // The detector is made for the web, where UTF-16 always has a byte-order mark.
        [1..=0x7f, 0, ..] => UTF_16LE,
        [0, 1..=0x7f, ..] => UTF_16BE,
        _ => {
            // The detector is slow after the first byte that is not ASCII, so it gets only a sample.
            let end = bytes.len().min(Encoding::ascii_valid_up_to(bytes) + SAMPLE);
            let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
            detector.feed(&bytes[..end], false);
            // A Western domain makes it prefer Windows-1252 where there is little to go by.
            detector.guess(Some(b"uk"), Utf8Detection::Allow)
        }
    }
}

pub(super) fn decode(name: &str, bytes: Vec<u8>) -> Result<String> {
    let mut text = decode_unchanged(name, bytes)?;
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    // Concatenated files have a byte-order mark where each part starts.
    if text.contains('\u{feff}') {
        text = text.replace('\u{feff}', "");
    }
    Ok(text)
}
