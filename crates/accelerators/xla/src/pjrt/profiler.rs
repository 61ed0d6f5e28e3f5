//! PJRT's extension for profiling. Its structures are not in the header that `sys.rs` is held to.

use std::ffi::{c_int, c_void};
use std::ptr;

use anyhow::{Context, Result, bail};

use super::plugin::{Plugin, text};
use super::sys::{self, Function, Handle};

#[repr(C)]
struct Extension {
    struct_size: usize,
    r#type: c_int,
    next: *const Extension,
    /// Only in the profiler's extension.
    api: *const Api,
}

#[repr(C)]
struct Api {
    struct_size: usize,
    private: Handle,
    error_destroy: unsafe extern "C" fn(*mut Error),
    error_message: unsafe extern "C" fn(*mut Error),
    error_get_code: Function,
    create: Function,
    destroy: Function,
    start: Function,
    stop: Function,
    collect_data: Function,
}

#[repr(C)]
struct Error {
    struct_size: usize,
    private: Handle,
    error: Handle,
    message: *const u8,
    message_size: usize,
}

#[repr(C)]
struct Create {
    struct_size: usize,
    options: *const u8,
    options_size: usize,
    profiler: Handle,
}

/// Only `collect_data` has the last two fields.
#[repr(C)]
struct Arguments {
    struct_size: usize,
    profiler: Handle,
    buffer: *const u8,
    buffer_size: usize,
}

/// A running profiler.
pub(crate) struct Profiler {
    api: &'static Api,
    handle: Handle,
}

// SAFETY: PJRT's objects may be used from any thread.
unsafe impl Send for Profiler {}

impl Profiler {
    /// `options` is a `ProfileOptions` message.
    pub(crate) fn start(plugin: Plugin, options: &[u8]) -> Result<Self> {
        // SAFETY: every extension begins with the first three fields, and lasts as long as the library.
        let api = unsafe {
            let mut extension = ptr::with_exposed_provenance::<Extension>(plugin.extensions);
            while !extension.is_null() && (*extension).r#type != sys::PROFILER {
                extension = (*extension).next;
            }
            extension
                .as_ref()
                .and_then(|extension| extension.api.as_ref())
                .context("the plugin has no profiler")?
        };
        let mut create = Create {
            struct_size: size_of::<Create>(),
            options: options.as_ptr(),
            options_size: options.len(),
            profiler: ptr::null_mut(),
        };
        // SAFETY: the options outlive the call.
        unsafe { call(api, api.create, (&raw mut create).cast()) }?;
        let profiler = Self { api, handle: create.profiler };
        profiler.call(api.start).map(|_| profiler)
    }

    /// Gives an `XSpace` message.
    pub(crate) fn stop(self) -> Result<Vec<u8>> {
        self.call(self.api.stop)?;
        let Arguments { buffer, buffer_size, .. } = self.call(self.api.collect_data)?;
        Ok(if buffer_size == 0 {
            Vec::new()
        } else {
            // SAFETY: the profiler owns the bytes, and only an empty buffer may be null.
            unsafe { std::slice::from_raw_parts(buffer, buffer_size) }.to_vec()
        })
    }

    fn call(&self, function: Function) -> Result<Arguments> {
        let mut arguments = Arguments {
            struct_size: size_of::<Arguments>(),
            profiler: self.handle,
            buffer: ptr::null(),
            buffer_size: 0,
        };
        // SAFETY: the profiler is live, and every function but `create` takes these arguments.
        unsafe { call(self.api, function, (&raw mut arguments).cast()) }.map(|()| arguments)
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        drop(self.call(self.api.destroy));
    }
}

/// # Safety
/// `arguments` must be those of `function`.
unsafe fn call(api: &Api, function: Function, arguments: *mut c_void) -> Result<()> {
    // SAFETY: the caller's promise. An error owns its message until it is destroyed.
    unsafe {
        let error = function(arguments);
        if error.is_null() {
            return Ok(());
        }
        let mut error = Error {
            struct_size: size_of::<Error>(),
            private: ptr::null_mut(),
            error,
            message: ptr::null(),
            message_size: 0,
        };
        (api.error_message)(&raw mut error);
        let message = text(error.message, error.message_size);
        (api.error_destroy)(&raw mut error);
        bail!("the plugin's profiler failed: {message}")
    }
}
