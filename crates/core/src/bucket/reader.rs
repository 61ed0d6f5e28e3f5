//! Reads an object as a file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::panic::{RefUnwindSafe, UnwindSafe};

use super::Address;

const BLOCK: u64 = 4 << 20;
/// How many blocks a reader that goes straight on fetches at once.
const READ_AHEAD: usize = 8;

/// It fetches only the blocks that are read, and keeps them in a nameless local file. So a rank downloads just its
/// shards, and what has been checked once can be read again, even if the object is gone by then.
pub(crate) struct ObjectReader {
    object: Address,
    size: u64,
    position: u64,
    is_fetched: Vec<bool>,
    fetched: Option<File>,
    on_error: Box<dyn Fn(&io::Error) + Send + Sync + UnwindSafe + RefUnwindSafe>,
}

impl ObjectReader {
    pub(crate) fn new(object: Address, size: u64) -> Self {
        Self {
            object,
            size,
            position: 0,
            is_fetched: vec![false; size.div_ceil(BLOCK) as usize],
            fetched: None,
            on_error: Box::new(|_| ()),
        }
    }

    /// Shows `note` each request that fails.
    pub(crate) fn on_error(
        self,
        note: impl Fn(&io::Error) + Send + Sync + UnwindSafe + RefUnwindSafe + 'static,
    ) -> Self {
        Self { on_error: Box::new(note), ..self }
    }

    fn fetch(&mut self, block: usize) -> io::Result<&mut File> {
        let file = match &mut self.fetched {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        let goes_on = block > 1 && self.is_fetched[block - 2..block] == [true; 2];
        let wanted = self.is_fetched[block..].iter().take(if goes_on { READ_AHEAD } else { 1 });
        let blocks = block..block + wanted.take_while(|is_fetched| !**is_fetched).count();
        if !blocks.is_empty() {
            let range = |block| block as u64 * BLOCK..self.size.min((block as u64 + 1) * BLOCK);
            let parts =
                self.object.bucket.read_ranges(&self.object.key, &Vec::from_iter(blocks.clone().map(range)));
            let parts = parts.inspect_err(&self.on_error)?;
            file.seek(SeekFrom::Start(range(block).start))?;
            parts.iter().try_for_each(|part| file.write_all(part))?;
            self.is_fetched[blocks].fill(true);
        }
        Ok(file)
    }
}

impl Read for ObjectReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let position = self.position;
        if position >= self.size {
            return Ok(0);
        }
        let file = self.fetch((position / BLOCK) as usize)?;
        file.seek(SeekFrom::Start(position))?;
        let len = file.take(BLOCK - position % BLOCK).read(out)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for ObjectReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.size.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
