//! Counts the bytes in use. The resident size cannot show them, since the allocator keeps freed memory.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use fulmen::ReusingAllocator;

/// Smaller blocks are not counted, so that the threads do not compete for the counter.
const SMALLEST: usize = 4096;

static BYTES: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

pub(crate) fn mib_in_use() -> f64 {
    BYTES.load(Relaxed) as f64 / f64::from(1 << 20)
}

fn count(added: usize, removed: usize) {
    let [added, removed] = [added, removed].map(|size| if size < SMALLEST { 0 } else { size });
    if added != removed {
        BYTES.fetch_add(added.wrapping_sub(removed), Relaxed);
    }
}

// SAFETY: each call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: the caller keeps the same contract.
        unsafe { ReusingAllocator.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: as above.
        unsafe { ReusingAllocator.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size, layout.size());
        // SAFETY: as above.
        unsafe { ReusingAllocator.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(0, layout.size());
        // SAFETY: as above.
        unsafe { ReusingAllocator.dealloc(block, layout) }
    }
}
