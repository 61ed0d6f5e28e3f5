//! What a hook logs besides numbers, until the step is recorded.

use serde::{Deserialize, Serialize};

use crate::logger::Image;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Media {
    Text(String),
    Image(#[serde(with = "SavedImage")] Image),
    Histogram(Vec<f32>),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Image")]
struct SavedImage {
    width: usize,
    height: usize,
    channels: usize,
    pixels: Vec<u8>,
}
