//! An allocator for programs that train on the CPU.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::sync::Once;

use libmimalloc_sys::{mi_option_arena_purge_immediate_size, mi_option_purge_delay, mi_option_set_default};
use mimalloc::MiMalloc;

/// mimalloc, set to keep freed memory for a minute. A step then reuses the last one's buffers, where the system's
/// allocator would have the kernel clear fresh pages for each. `MIMALLOC_PURGE_DELAY` sets other milliseconds.
///
/// Only a program can choose its allocator:
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: fulmen_kernels::ReusingAllocator = fulmen_kernels::ReusingAllocator;
/// # fn main() {}
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct ReusingAllocator;

#[inline]
fn mimalloc() -> MiMalloc {
    static CONFIGURED: Once = Once::new();
    // SAFETY: it sets numbers, and no other thread allocates until it has.
    CONFIGURED.call_once(|| unsafe {
        mi_option_set_default(mi_option_purge_delay, 60_000);
        // In KiB. By default a large block, such as an embedding's gradient, is given back at once.
        mi_option_set_default(mi_option_arena_purge_immediate_size, 1 << 30);
    });
    MiMalloc
}

// SAFETY: every call goes to mimalloc as it came.
unsafe impl GlobalAlloc for ReusingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { mimalloc().alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { mimalloc().alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { MiMalloc.realloc(pointer, layout, new_size) }
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { MiMalloc.dealloc(pointer, layout) }
    }
}
