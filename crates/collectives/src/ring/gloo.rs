//! A rank's two Gloo connections, behind the C interface in `gloo.cc`.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, CString, c_char, c_int, c_void},
    net::IpAddr,
    ptr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// Above Gloo's own limit for an address.
const LONGEST_ADDRESS: usize = 256;

unsafe extern "C" {
    fn fulmen_gloo_open(address: *const c_char, interface: *const c_char, opened: *mut *mut c_void) -> Cause;
    fn fulmen_gloo_address(pairs: *mut c_void, index: c_int, out: *mut u8, capacity: usize) -> usize;
    fn fulmen_gloo_connect(pairs: *mut c_void, index: c_int, address: *const u8, size: usize) -> Cause;
    fn fulmen_gloo_post(pairs: *mut c_void, index: c_int, data: *mut u8, size: usize) -> Cause;
    fn fulmen_gloo_wait(pairs: *mut c_void, index: c_int) -> Cause;
    fn fulmen_gloo_interrupt(pairs: *mut c_void);
    fn fulmen_gloo_release_buffers(pairs: *mut c_void);
    fn fulmen_gloo_free(pairs: *mut c_void);
}

/// Null, or the text of an exception.
#[repr(transparent)]
struct Cause(*const c_char);

impl Cause {
    fn on(self, side: Side) -> Result<(), Broken> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: it is a C string until this thread's next call.
        let text = unsafe { CStr::from_ptr(self.0) }.to_string_lossy();
        // Gloo starts with the place in its own source.
        let cause = text.split_once("] ").map_or(&*text, |(_, cause)| cause).to_owned();
        Err(Broken { side, cause })
    }
}

/// A rank receives from the previous rank, and sends to the next.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Previous,
    Next,
}

pub(crate) struct Broken {
    pub(crate) side: Side,
    pub(crate) cause: String,
}

pub(crate) struct Pairs {
    raw: *mut c_void,
    /// Counts the starts and the ends of waits, so it is odd during one.
    waits: AtomicU64,
}

// SAFETY: `gloo.cc` and Gloo lock all that their functions share.
unsafe impl Send for Pairs {}
// SAFETY: as above.
unsafe impl Sync for Pairs {}

impl Pairs {
    /// Listens on `address`, unless `GLOO_SOCKET_IFNAME` names an interface.
    pub(crate) fn open(address: IpAddr) -> Result<Self, String> {
        let interfaces = env::var("GLOO_SOCKET_IFNAME").unwrap_or_default();
        let [address, interface] = [&address.to_string(), interfaces.split(',').next().unwrap_or_default()]
            .map(|text| CString::new(text).expect("neither an address nor a variable holds a NUL"));
        let mut raw = ptr::null_mut();
        // SAFETY: both are C strings, and `raw` is written only on success.
        let opened = unsafe { fulmen_gloo_open(address.as_ptr(), interface.as_ptr(), &mut raw) };
        opened.on(Side::Next).map_err(|broken| broken.cause)?;
        Ok(Self { raw, waits: AtomicU64::new(0) })
    }

    pub(crate) fn address(&self, side: Side) -> Vec<u8> {
        let mut address = [0; LONGEST_ADDRESS];
        // SAFETY: the handle is live, and at most the given capacity is written.
        let len =
            unsafe { fulmen_gloo_address(self.raw, side as c_int, address.as_mut_ptr(), address.len()) };
        address[..len].to_vec()
    }

    pub(crate) fn connect(&self, side: Side, address: &[u8]) -> Result<(), Broken> {
        // SAFETY: the handle is live, and Gloo checks the address's length.
        self.timed(|| unsafe {
            fulmen_gloo_connect(self.raw, side as c_int, address.as_ptr(), address.len())
        })
        .on(side)
    }

    /// Starts to receive into `bytes`, or to send them. Messages keep their order.
    ///
    /// # Safety
    ///
    /// Gloo uses `bytes` until the matching [`wait`](Self::wait) succeeds, or until
    /// [`release_buffers`](Self::release_buffers).
    pub(super) unsafe fn post(&self, side: Side, bytes: *mut [u8]) -> Result<(), Broken> {
        // SAFETY: the caller's promise.
        unsafe { fulmen_gloo_post(self.raw, side as c_int, bytes.cast(), bytes.len()) }.on(side)
    }

    /// Waits for the oldest message on this side.
    ///
    /// # Safety
    ///
    /// There must be one, and only one thread may post, wait and release.
    pub(super) unsafe fn wait(&self, side: Side) -> Result<(), Broken> {
        // SAFETY: the caller's promise.
        self.timed(|| unsafe { fulmen_gloo_wait(self.raw, side as c_int) }).on(side)
    }

    /// Closes the connections, and forgets all messages.
    ///
    /// # Safety
    ///
    /// No other thread may be posting or waiting.
    pub(super) unsafe fn release_buffers(&self) {
        // SAFETY: the caller's promise.
        unsafe { fulmen_gloo_release_buffers(self.raw) }
    }

    /// Closes the connections, and fails any wait. It is for another thread to call.
    pub(crate) fn interrupt(&self) {
        // SAFETY: the handle is live.
        unsafe { fulmen_gloo_interrupt(self.raw) }
    }

    /// A number that identifies the wait in progress, if there is one.
    pub(crate) fn current_wait(&self) -> Option<u64> {
        Some(self.waits.load(Relaxed)).filter(|count| count % 2 == 1)
    }

    fn timed(&self, wait: impl FnOnce() -> Cause) -> Cause {
        self.waits.fetch_add(1, Relaxed);
        let cause = wait();
        self.waits.fetch_add(1, Relaxed);
        cause
    }
}

impl Drop for Pairs {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { fulmen_gloo_free(self.raw) }
    }
}
