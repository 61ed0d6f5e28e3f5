//! A file's bytes, decompressed and bounded.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use flate2::bufread::MultiGzDecoder;
use fulmen_collectives::{Cluster, Launcher};
use fulmen_core::internal::is_pipe;

pub(super) const MIB: u64 = 1 << 20;
pub(super) const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Opens a file that may be gzipped, and refuses one above `limit` without reading it.
pub(super) fn open(path: &Path, limit: u64) -> Result<Box<dyn Read>> {
    // A spawned rank would wait forever to open a named pipe, because its parent has already read it.
    let is_spawned = || Cluster::detect().ok().flatten().is_some_and(|it| it.launcher() == Launcher::Fulmen);
    ensure!(!(is_pipe(path) && is_spawned()), "it is a pipe");
    let file = File::open(path).context("cannot open it")?;
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "it is a folder; give a file");
    ensure!(metadata.len() <= limit, too_large(limit));
    decompressed(BufReader::new(file))
}

/// Detects gzip by the content, since browsers unpack a download and keep its `.gz`.
pub(super) fn decompressed<'a>(mut input: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    let is_gzipped = input.fill_buf()?.starts_with(&GZIP_MAGIC);
    Ok(if is_gzipped { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) })
}

/// Reads at most `count` bytes. Memory grows with the bytes read, so a false size in a header is harmless.
pub(super) fn take(input: &mut dyn Read, count: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(count).read_to_end(&mut bytes).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => {
            anyhow!("it is truncated: its gzip stream ends early; fetch it again")
        }
        _ => anyhow!("cannot read it: {cause}"),
    })?;
    Ok(bytes)
}

pub(super) fn take_all(input: &mut dyn Read, limit: u64) -> Result<Vec<u8>> {
    let bytes = take(input, limit + 1)?;
    ensure!(bytes.len() as u64 <= limit, too_large(limit));
    Ok(bytes)
}

fn too_large(limit: u64) -> String {
    format!("it holds more than the limit of {} MiB; give a smaller file", limit / MIB)
}
