//! Readers for data files as people save them: text, labelled CSV tables and IDX arrays.
//!
//! Each takes a file gzipped or not, has a size limit that also holds after decompression, and fails
//! with one message that names the file, the place and the cause.

mod bytes;
mod cells;
mod classes;
mod columns;
mod csv;
mod features;
mod header;
mod idx;
mod numbers;
mod settings;
mod table;
mod text;
mod texts;
mod totals;

pub use csv::Csv;
pub use idx::Idx;
pub use table::Table;
pub(crate) use text::read_text_within;
pub use text::{read_text, read_text_unchanged};
pub use texts::Texts;

use crate::Error;

fn in_file(name: impl std::fmt::Display) -> impl FnOnce(anyhow::Error) -> Error {
    move |cause| Error::Data { at: name.to_string(), cause }
}
