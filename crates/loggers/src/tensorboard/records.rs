//! TFRecord framing: a length, its checksum, the data, and the data's checksum.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

const FRAME_BYTES: u64 = 16;

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

pub(super) fn frame(data: &[u8]) -> Vec<u8> {
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), data, &checksum(data)].concat()
}

/// The offset of the file's first record that is incomplete, or whose data `is_unwanted`.
pub(super) fn find(path: &Path, is_unwanted: impl Fn(&[u8]) -> bool) -> io::Result<Option<u64>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    let mut reader = BufReader::new(&file);
    let (mut kept, mut data) = (0, Vec::new());
    while let Some(room) = (size - kept).checked_sub(FRAME_BYTES) {
        let (mut length, mut sum) = ([0; 8], [0; 4]);
        reader.read_exact(&mut length)?;
        reader.read_exact(&mut sum)?;
        let (is_sound, length) = (sum == checksum(&length), u64::from_le_bytes(length));
        if !is_sound || length > room {
            break;
        }
        data.resize(length as usize, 0);
        reader.read_exact(&mut data)?;
        if is_unwanted(&data) {
            break;
        }
        reader.read_exact(&mut sum)?;
        kept += FRAME_BYTES + length;
    }
    Ok((kept < size).then_some(kept))
}
