//! The shared memory of a job: the [`SharedState`], then two mailboxes (send buffers) for each rank.
#![allow(unsafe_code)]

use std::{
    os::fd::OwnedFd,
    ptr::{self, NonNull},
    slice,
};

use rustix::{
    fs::{MemfdFlags, Mode, fchmod, fstat, ftruncate, memfd_create},
    mm::{MapFlags, ProtFlags, mmap, munmap},
};

use super::state::{Common, RankSlot, SharedState};
use crate::{Error, Result, error::Attempt};

/// Larger messages would leave the second-level cache between being written and being read.
const MAX_MESSAGE: usize = 256 << 10;
const MAX_MAILBOX: usize = 2 << 20;

/// One process's mapping. The memory has no name, so it goes away with the last process that maps it.
pub(super) struct Segment {
    base: NonNull<u8>,
    layout: Layout,
    pub(super) rank: usize,
}

// SAFETY: the mapping belongs to no thread. The state is all atomics, and mailboxes need `unsafe` to reach.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

#[derive(Clone, Copy)]
struct Layout {
    ranks: usize,
    capacity: usize,
}

impl Layout {
    fn new(ranks: usize) -> Self {
        Self { ranks, capacity: (MAX_MAILBOX / ranks).min(MAX_MESSAGE).next_multiple_of(64) }
    }

    /// Where a message starts. A rank uses its two mailboxes in alternate rounds.
    fn offset(self, sender: usize, round: u64, index: usize) -> usize {
        let mailbox = 2 * sender + (round % 2) as usize;
        size_of::<Common>()
            + self.ranks * size_of::<RankSlot>()
            + (mailbox * self.ranks + index) * self.capacity
    }

    fn len(self) -> usize {
        self.offset(self.ranks, 0, 0)
    }
}

impl Segment {
    /// Makes the memory, zeroed, and returns the descriptor through which other ranks map it.
    pub(super) fn create(rank: usize, ranks: usize) -> Result<(Self, OwnedFd)> {
        let memory = memfd_create("fulmen-job", MemfdFlags::CLOEXEC).attempting("create shared memory")?;
        fchmod(&memory, Mode::RUSR | Mode::WUSR).attempting("make shared memory private")?;
        ftruncate(&memory, Layout::new(ranks).len() as u64).attempting("size shared memory")?;
        Ok((Self::map(&memory, rank, ranks)?, memory))
    }

    pub(super) fn map(memory: &OwnedFd, rank: usize, ranks: usize) -> Result<Self> {
        let layout = Layout::new(ranks);
        if fstat(memory).attempting("inspect shared memory")?.st_size as u64 != layout.len() as u64 {
            return Err(Error::Start("rank 0 is another build of this program; run one build".to_owned()));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base = unsafe { mmap(ptr::null_mut(), layout.len(), access, MapFlags::SHARED, memory, 0) }
            .attempting("map shared memory")?;
        let base = NonNull::new(base.cast()).expect("the kernel never picks address 0");
        Ok(Self { base, layout, rank })
    }

    pub(super) fn capacity(&self) -> usize {
        self.layout.capacity
    }

    pub(super) fn state(&self) -> SharedState<'_> {
        // SAFETY: the mapping is page-aligned and starts with room for a `Common` and a `RankSlot` per rank, which
        // have the same alignment. Both hold only atomics, so any bytes are valid and may change at any time.
        let (common, slots) = unsafe {
            let common = self.base.cast::<Common>();
            (
                common.as_ref(),
                slice::from_raw_parts(common.add(1).cast::<RankSlot>().as_ptr(), self.layout.ranks),
            )
        };
        SharedState::new(common, slots, self.rank)
    }

    /// Writes `bytes` as message `index` of this rank's mailbox for `round`.
    ///
    /// # Safety
    ///
    /// Nobody else, in any process, may use that mailbox meanwhile.
    pub(super) unsafe fn write(&self, round: u64, index: usize, bytes: &[u8]) {
        assert!(bytes.len() <= self.layout.capacity);
        let message = self.message(self.rank, round, index);
        // SAFETY: `bytes` fits, and cannot overlap the mailbox, which the caller has to itself.
        unsafe { super::streaming::copy(bytes, message) }
    }

    /// Message `index` of `sender`'s mailbox for `round`.
    ///
    /// # Safety
    ///
    /// `sender` may not write to that mailbox while the result lives.
    pub(super) unsafe fn read(&self, sender: usize, round: u64, index: usize) -> &[u8] {
        // SAFETY: the message is mapped and initialized, and the caller promises that it does not change.
        unsafe { slice::from_raw_parts(self.message(sender, round, index), self.layout.capacity) }
    }

    fn message(&self, sender: usize, round: u64, index: usize) -> *mut u8 {
        assert!(sender < self.layout.ranks && index < self.layout.ranks);
        self.base.as_ptr().wrapping_add(self.layout.offset(sender, round, index))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and every reference into it borrows `self`.
        _ = unsafe { munmap(self.base.as_ptr().cast(), self.layout.len()) };
    }
}
