//! The functions of NCCL that Fulmen calls, loaded when first needed.
//!
//! cudarc has bindings too, but it never looks for `libnccl.so.2`, the only name that NVIDIA's runtime
//! packages and wheels install, and it panics on a missing symbol.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;

/// 2.14.0, the first whose calls can return before they finish.
const OLDEST: c_int = 21_400;
pub(super) const SUCCESS: c_int = 0;
pub(super) const IN_PROGRESS: c_int = 7;
pub(super) const F32: c_int = 7;
pub(super) const SUM: c_int = 0;

/// A communicator or a CUDA stream.
pub(super) type Handle = *mut c_void;
/// A place in a GPU's memory.
pub(super) type Address = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub(super) [u8; 128]);

/// `ncclConfig_t` as in 2.14. Later versions read `size` and `version`, and default their newer fields.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_int,
    pub(super) blocking: c_int,
    /// Padding in 2.14. Later versions have an option here, which `c_int::MIN` leaves unset.
    unset: c_int,
}

impl Config {
    pub(super) fn nonblocking() -> Self {
        Self { size: size_of::<Self>(), magic: 0xcafe_beef, version: OLDEST, blocking: 0, unset: c_int::MIN }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Api {
    pub(super) get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    pub(super) init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int,
    pub(super) get_async_error: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    pub(super) abort: unsafe extern "C" fn(Handle) -> c_int,
    pub(super) group_start: unsafe extern "C" fn() -> c_int,
    pub(super) group_end: unsafe extern "C" fn() -> c_int,
    pub(super) all_reduce:
        unsafe extern "C" fn(Address, Address, usize, c_int, c_int, Handle, Handle) -> c_int,
    pub(super) reduce:
        unsafe extern "C" fn(Address, Address, usize, c_int, c_int, c_int, Handle, Handle) -> c_int,
    pub(super) broadcast:
        unsafe extern "C" fn(Address, Address, usize, c_int, c_int, Handle, Handle) -> c_int,
    pub(super) get_error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Api {
    /// `name` is a path, or a name for the system's loader to look for.
    pub(super) fn load(name: &OsStr) -> Result<Self> {
        // SAFETY: NCCL's initializers are sound to run.
        let library =
            unsafe { Library::new(name) }.with_context(|| format!("cannot load {}", name.display()))?;
        // NCCL's threads may outlive any communicator, so it is never unloaded.
        let library = &*Box::leak(Box::new(library));
        // SAFETY: each type is the function's in nccl.h, with `c_int` for the enums.
        let bound = unsafe { Self::bind(library) };
        bound.with_context(|| format!("{} is not NCCL 2.14 or later", name.display()))
    }

    unsafe fn bind(library: &'static Library) -> Result<Self> {
        // SAFETY: the caller vouches for the types, and the library stays loaded.
        unsafe {
            let get_version: unsafe extern "C" fn(*mut c_int) -> c_int = *library.get("ncclGetVersion")?;
            let mut version = 0;
            ensure!(
                get_version(&mut version) == SUCCESS && version >= OLDEST,
                "its version code is {version}"
            );
            Ok(Self {
                get_unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRankConfig")?,
                get_async_error: *library.get("ncclCommGetAsyncError")?,
                abort: *library.get("ncclCommAbort")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                all_reduce: *library.get("ncclAllReduce")?,
                reduce: *library.get("ncclReduce")?,
                broadcast: *library.get("ncclBroadcast")?,
                get_error_string: *library.get("ncclGetErrorString")?,
            })
        }
    }

    pub(super) fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: it writes one id.
        self.has_finished(unsafe { (self.get_unique_id)(&mut id) })?;
        Ok(id)
    }

    /// Reads a status, which is an error unless the work has finished or is under way.
    pub(super) fn has_finished(&self, status: c_int) -> Result<bool> {
        if matches!(status, SUCCESS | IN_PROGRESS) {
            return Ok(status == SUCCESS);
        }
        // SAFETY: it returns a static C string for any status.
        let text = unsafe { CStr::from_ptr((self.get_error_string)(status)) }.to_string_lossy();
        bail!(
            "NCCL failed with `{text}`; NCCL_DEBUG=WARN shows why, and FULMEN_NCCL=off goes through the host"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(name: &str) -> String {
        format!("{:#}", Api::load(name.as_ref()).err().unwrap())
    }

    #[test]
    fn a_missing_library_is_an_error_that_names_it() {
        assert!(refusal("/nowhere/libnccl.so.2").starts_with("cannot load /nowhere/libnccl.so.2"));
    }

    #[test]
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    fn another_library_is_an_error_that_names_the_version() {
        assert!(refusal("libm.so.6").starts_with("libm.so.6 is not NCCL 2.14 or later"));
    }
}
