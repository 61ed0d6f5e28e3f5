//! Encodings that several loggers share.

use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use fulmen_core::logger::Image;
use serde_json::Value;

/// JSON has no number that is not finite. These strings are protobuf's, and Python's `float` and
/// JavaScript's `Number` read them too.
pub(crate) fn json_number(value: f64) -> Value {
    match value {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if value.is_nan() => "NaN".into(),
        _ => value.into(),
    }
}

/// A hyper-parameter as a person would write it: a string has no quotes.
pub(crate) fn plain_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

pub(crate) fn png(image: &Image) -> Result<Vec<u8>> {
    const UNFILTERED: u8 = 0;
    let colour_type = match image.channels() {
        1 => 0,
        3 => 2,
        _ => 6,
    };
    let (width, height) = (u32::try_from(image.width())?, u32::try_from(image.height())?);
    let header = [&width.to_be_bytes()[..], &height.to_be_bytes(), &[8, colour_type, 0, 0, 0]].concat();
    let mut rows = ZlibEncoder::new(Vec::new(), Compression::fast());
    for row in image.pixels().chunks(image.width() * image.channels()) {
        rows.write_all(&[UNFILTERED])?;
        rows.write_all(row)?;
    }
    let mut file = b"\x89PNG\r\n\x1a\n".to_vec();
    for (kind, data) in [(b"IHDR", header), (b"IDAT", rows.finish()?), (b"IEND", Vec::new())] {
        file.extend(u32::try_from(data.len())?.to_be_bytes());
        let start = file.len();
        file.extend(kind.iter().chain(&data));
        file.extend(crc32fast::hash(&file[start..]).to_be_bytes());
    }
    Ok(file)
}

pub(crate) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
