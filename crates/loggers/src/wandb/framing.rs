//! The framing of a `.wandb` file, which is LevelDB's log format with a header and another checksum.
//!
//! The file consists of blocks. A record is split into chunks that never cross a block's end, and each chunk
//! starts with a checksum, its length and its kind.

use std::io::{self, ErrorKind, Read};

/// A name, a magic number and the version. It counts as a part of the first block.
pub(super) const FILE_HEADER: [u8; 7] = *b":W&B\xe1\xbe\0";
const BLOCK: usize = 32 << 10;
const CHUNK_HEADER: usize = 7;
const FULL: u8 = 1;
const FIRST: u8 = 2;
const MIDDLE: u8 = 3;
const LAST: u8 = 4;

fn checksum(kind: u8, data: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&[kind]);
    hasher.update(data);
    hasher.finalize().to_le_bytes()
}

fn left_in_block(offset: u64) -> usize {
    BLOCK - (offset % BLOCK as u64) as usize
}

/// The zeros that end a block in which no chunk's header fits.
fn padding(offset: u64) -> usize {
    Some(left_in_block(offset)).filter(|&left| left < CHUNK_HEADER).unwrap_or(0)
}

/// Appends `record` to `out`, whose first byte will be at `start` in the file.
pub(super) fn frame(mut record: &[u8], start: u64, out: &mut Vec<u8>) {
    let mut kinds = [FULL, FIRST];
    loop {
        out.resize(out.len() + padding(start + out.len() as u64), 0);
        let room = left_in_block(start + out.len() as u64) - CHUNK_HEADER;
        let (data, rest) = record.split_at(room.min(record.len()));
        let kind = kinds[usize::from(!rest.is_empty())];
        out.extend(checksum(kind, data));
        out.extend((data.len() as u16).to_le_bytes());
        out.push(kind);
        out.extend(data);
        if rest.is_empty() {
            return;
        }
        (record, kinds) = (rest, [LAST, MIDDLE]);
    }
}

/// Passes each record to `keep`, until that refuses one or one is incomplete. Returns where the last kept
/// record ends, which is 0 if there is none.
pub(super) fn scan(mut file: impl Read, mut keep: impl FnMut(&[u8]) -> bool) -> io::Result<u64> {
    let mut fill = |buffer: &mut [u8]| match file.read_exact(buffer) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
        outcome => outcome.map(|()| true),
    };
    let mut header = [0; CHUNK_HEADER];
    if !fill(&mut header)? || header != FILE_HEADER {
        return Ok(0);
    }
    let (mut kept, mut offset, mut record) = (0, FILE_HEADER.len() as u64, Vec::new());
    while fill(&mut header[..padding(offset)])? && fill(&mut header)? {
        let [sum @ .., low, high, kind] = header;
        let (start, length) = (record.len(), usize::from(u16::from_le_bytes([low, high])));
        record.resize(start + length, 0);
        if !fill(&mut record[start..])? || sum != checksum(kind, &record[start..]) {
            break;
        }
        offset += (padding(offset) + CHUNK_HEADER + length) as u64;
        if matches!(kind, FULL | LAST) {
            if !keep(&record) {
                break;
            }
            kept = offset;
            record.clear();
        }
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_survive_wherever_a_block_ends() {
        for length in BLOCK - 30..BLOCK {
            let records = [vec![1; length], vec![2; 3 * BLOCK], vec![3]];
            let mut file = FILE_HEADER.to_vec();
            records.iter().for_each(|record| frame(record, 0, &mut file));
            let mut read = Vec::new();
            let end = scan(&file[..], |record| {
                read.push(record.to_vec());
                true
            });
            assert!(end.unwrap() == file.len() as u64 && read == records, "after {length} bytes");
        }
    }
}
