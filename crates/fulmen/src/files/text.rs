//! Text in the encodings and line endings that editors and spreadsheets write.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::bytes::{self, MIB};
use super::in_file;
use crate::Error;

pub(super) const LIMIT: u64 = 256 * MIB;

/// Reads up to 256 MiB of UTF-8 or UTF-16, with no byte-order mark left and `\n` for every line ending.
///
/// A byte that is not UTF-8 is taken as Windows-1252, with a warning.
pub fn read_text(path: impl AsRef<Path>) -> Result<String, Error> {
    read_text_within(path.as_ref(), LIMIT)
}

/// The same with its line endings as they are, for a model that should see the very text.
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
    let mut text = match bytes[..] {
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            bail!("it is a workbook, a document or a zip archive; save it as plain text or CSV")
        }
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => from_utf16(&bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => from_utf16(&bytes, u16::from_be_bytes)?,
        _ => {
            ensure!(!bytes.contains(&0), NOT_TEXT);
            String::from_utf8(bytes).unwrap_or_else(|invalid| from_mixed(name, invalid.as_bytes()))
        }
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

pub(super) fn decode(name: &str, bytes: Vec<u8>) -> Result<String> {
    let mut text = decode_unchanged(name, bytes)?;
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    // Files that were joined have a mark at each seam.
    if text.contains('\u{feff}') {
        text = text.replace('\u{feff}', "");
    }
    Ok(text)
}

const NOT_TEXT: &str = "it holds zero bytes, so it is not UTF-8 or UTF-16 text; save it as UTF-8";

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, rest) = bytes.as_chunks();
    let text: Option<String> = char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect();
    let text = text.filter(|_| rest.is_empty());
    let text = text.context("it starts as UTF-16, but is truncated or is not text; save it as UTF-8")?;
    ensure!(!text.contains('\0'), NOT_TEXT);
    Ok(text)
}

fn from_mixed(name: &str, bytes: &[u8]) -> String {
    /// Where Windows-1252 differs from the first 256 code points: the bytes 0x80 to 0x9f.
    const HIGH: &str = "€\u{81}‚ƒ„…†‡ˆ‰Š‹Œ\u{8d}Ž\u{8f}\u{90}‘’“”•–—˜™š›œ\u{9d}žŸ";
    tracing::warn!("{name} is not all UTF-8; reading the other bytes as Windows-1252");
    let legacy = |&byte: &u8| HIGH.chars().nth(usize::from(byte) - 0x80).unwrap_or(byte.into());
    bytes
        .utf8_chunks()
        .flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().map(legacy)))
        .collect()
}
