//! File operations whose errors name the path.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::Result;

pub(crate) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> anyhow::Error {
    move |cause| fulmen_core::Error::Io { action, path: path.to_owned(), cause }.into()
}

pub(crate) fn open_if_present(path: &Path) -> Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some).map_err(cannot("read", path)),
    }
}
