//! Readers for data files as people save and publish them.
//!
//! Text, labelled CSV tables and IDX arrays are read whole, gzipped or not, up to a size limit. [`Records`] reads
//! JSON Lines and Parquet of any size, and the feature `images` adds folders of images. Each fails with one message
//! that names the file, the place and the cause.

mod bytes;
mod cells;
mod classes;
mod columns;
mod csv;
mod features;
mod folder;
mod header;
mod idx;
#[cfg(feature = "images")]
mod images;
mod numbers;
mod records;
mod settings;
mod table;
mod text;
mod texts;
mod totals;

pub use csv::Csv;
pub use idx::Idx;
#[cfg(feature = "images")]
pub use image;
#[cfg(feature = "images")]
pub use images::{ImageFolder, ImageTransform, decode_image};
pub use records::{RecordStream, Records};
pub use table::Table;
pub(crate) use text::read_text_within;
pub use text::{read_text, read_text_unchanged};
pub use texts::Texts;

use crate::Error;

fn in_file(name: impl std::fmt::Display) -> impl FnOnce(anyhow::Error) -> Error {
    move |cause| Error::Data { at: name.to_string(), cause }
}

/// The first 64 bits of a hash, which are enough to notice a change.
fn short_hash(hasher: sha2::Sha256) -> String {
    sha2::Digest::finalize(hasher)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}
