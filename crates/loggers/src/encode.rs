//! Encodings that several loggers share.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use fulmen_core::logger::Image;
use png::{ColorType, Compression};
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
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, image.width().try_into()?, image.height().try_into()?);
    encoder.set_compression(Compression::Fast);
    encoder.set_color(match image.channels() {
        1 => ColorType::Grayscale,
        3 => ColorType::Rgb,
        _ => ColorType::Rgba,
    });
    let mut writer = encoder.write_header()?;
    writer.write_image_data(image.pixels())?;
    writer.finish()?;
    Ok(file)
}

pub(crate) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
