//! Copying past the cache.
//!
//! When two ranks share no cache, as on different chiplets or sockets, an ordinary store must first take each
//! line back from the rank that read it last, and that rank must then fetch it from this one. Both are several
//! times slower than going through memory.
#![allow(unsafe_code)]

use std::ptr;

/// # Safety
///
/// `to` must be valid for writes of `bytes.len()` bytes, and may not overlap `bytes`.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn copy(bytes: &[u8], to: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    /// A shorter message would wait longer for memory than it saves.
    const SHORTEST: usize = 64 << 10;
    const VECTOR: usize = size_of::<__m128i>();
    let is_worth_it = bytes.len() >= SHORTEST && to.cast::<__m128i>().is_aligned();
    let streamed = if is_worth_it { bytes.len() / VECTOR * VECTOR } else { 0 };
    // SAFETY: every access is within the two ranges, the streaming stores are aligned, and the fence orders them
    // before anything that announces the message.
    unsafe {
        for offset in (0..streamed).step_by(VECTOR) {
            _mm_stream_si128(to.add(offset).cast(), _mm_loadu_si128(bytes.as_ptr().add(offset).cast()));
        }
        if streamed > 0 {
            _mm_sfence();
        }
        ptr::copy_nonoverlapping(bytes.as_ptr().add(streamed), to.add(streamed), bytes.len() - streamed);
    }
}

/// # Safety
///
/// `to` must be valid for writes of `bytes.len()` bytes, and may not overlap `bytes`.
#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn copy(bytes: &[u8], to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) }
}
