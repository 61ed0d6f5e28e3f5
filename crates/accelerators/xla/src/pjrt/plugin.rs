//! Loads a plugin, calls it, and frees what it hands out.

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fulmen_lazy::OutOfMemory;
use libloading::Library;

use super::sys::{self, Call, Function, Handle};

/// A PJRT plugin. It stays loaded for the rest of the process, since its threads never stop.
#[derive(Clone, Copy)]
pub struct Plugin {
    functions: &'static [Option<Function>],
    /// The address of the first of its extensions, or 0.
    pub(super) extensions: usize,
}

impl Plugin {
    /// Loads the shared library at `path`, which runs its code.
    pub fn load(path: &Path) -> Result<Self> {
        static LOADED: Mutex<Vec<(PathBuf, Plugin)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let mut load = || -> Result<Self> {
            let path = path.canonicalize()?;
            if let Some((_, plugin)) = loaded.iter().find(|(known, _)| *known == path) {
                return Ok(*plugin);
            }
            let plugin = Self::open(&path)?;
            loaded.push((path, plugin));
            Ok(plugin)
        };
        load().with_context(|| format!("cannot load the PJRT plugin {}", path.display()))
    }

    fn open(path: &Path) -> Result<Self> {
        // SAFETY: the user vouches for the library by naming it.
        let library = Box::leak(Box::new(unsafe { Library::new(path) }?));
        // SAFETY: this is the signature of PJRT's one entry point.
        let entry = unsafe { library.get::<unsafe extern "C" fn() -> *const sys::Api>("GetPjrtApi") };
        let entry = entry.map_err(|_| anyhow!("it has no `GetPjrtApi`, so it is some other library"))?;
        // SAFETY: as above.
        let table = unsafe { entry() };
        // SAFETY: every version's table begins with these fields, and lasts as long as the library.
        let api = unsafe { table.as_ref() }.context("`GetPjrtApi` gave nothing")?;
        let sys::Api_Version { major_version: major, minor_version: minor, .. } = api.pjrt_api_version;
        let (our_major, our_minor) = sys::VERSION;
        ensure!(
            major == our_major && minor >= our_minor,
            "it speaks PJRT {major}.{minor}; install one that speaks {our_major}.{our_minor} or a later {our_major}.x"
        );
        let count = api.struct_size.saturating_sub(size_of::<sys::Api>()) / size_of::<Function>();
        // SAFETY: the rest of the table, up to `struct_size`, is function pointers.
        let functions = unsafe { std::slice::from_raw_parts(table.add(1).cast(), count) };
        let plugin = Self { functions, extensions: api.extension_start.expose_provenance() };
        // SAFETY: it takes no pointers.
        unsafe { plugin.call(sys::Plugin_Initialize::default()) }?;
        Ok(plugin)
    }

    /// The version of CUDA that it was built for, unless it is another platform's.
    pub(crate) fn cuda_version(self) -> Result<Option<i64>> {
        // SAFETY: the attributes last as long as the process. An empty list may be null.
        unsafe {
            let call = self.call(sys::Plugin_Attributes::default())?;
            let mut attributes = (0..call.num_attributes).map(|index| &*call.attributes.add(index));
            Ok(attributes.find(|it| text(it.name, it.name_size) == "cuda_version").map(|it| it.int64_value))
        }
    }

    /// Returns the arguments, in which the plugin has left its results.
    ///
    /// # Safety
    /// Each handle must be a live one of this plugin, and each pointer valid for the length beside it.
    pub(super) unsafe fn call<C: Call>(self, mut arguments: C) -> Result<C> {
        // SAFETY: the caller's promise.
        let error = unsafe { self.function::<C>()?((&raw mut arguments).cast()) };
        if error.is_null() {
            return Ok(arguments);
        }
        let mut message = sys::Error_Message { error, ..Default::default() };
        // SAFETY: the error is live until it is destroyed, and it owns the message.
        let (message, code) = unsafe {
            self.call_infallible(&mut message)?;
            let message = text(message.message, message.message_size);
            let code = self.call(sys::Error_GetCode { error, ..Default::default() })?.code;
            self.call_infallible(&mut sys::Error_Destroy { error, ..Default::default() })?;
            (message, code)
        };
        // The CPU plugin reports a lack of memory only in the message.
        if code == sys::RESOURCE_EXHAUSTED || message.contains("Out of memory") {
            Err(OutOfMemory(message).into())
        } else {
            bail!(message)
        }
    }

    /// [`call`](Self::call), for the two functions that return nothing.
    unsafe fn call_infallible<C: Call>(self, arguments: &mut C) -> Result<()> {
        // SAFETY: the caller's promise, and this is their true signature.
        unsafe {
            let function =
                std::mem::transmute::<Function, unsafe extern "C" fn(*mut c_void)>(self.function::<C>()?);
            function(std::ptr::from_mut(arguments).cast());
        }
        Ok(())
    }

    fn function<C: Call>(self) -> Result<Function> {
        let name = || std::any::type_name::<C>().rsplit(':').next().unwrap_or_default();
        self.functions
            .get(C::INDEX)
            .copied()
            .flatten()
            .with_context(|| format!("the plugin lacks PJRT_{}", name()))
    }
}

/// # Safety
/// `bytes` must be valid for `length` bytes.
pub(super) unsafe fn text(bytes: *const u8, length: usize) -> String {
    // SAFETY: the caller's promise. An empty text may be null.
    let bytes = if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(bytes, length) } };
    String::from_utf8_lossy(bytes).into_owned()
}

/// A call that frees a handle.
pub(super) trait Destroy: Call {
    fn of(handle: Handle) -> Self;
}

macro_rules! destroyers {
    ($($call:ident: $field:ident),*) => {$(
        impl Destroy for sys::$call {
            fn of($field: Handle) -> Self {
                Self { $field, ..Default::default() }
            }
        }
    )*};
}

destroyers! {
    Buffer_Destroy: buffer,
    Client_Destroy: client,
    Event_Destroy: event,
    Executable_Destroy: executable,
    LoadedExecutable_Destroy: executable,
    TopologyDescription_Destroy: topology
}

/// A handle that `D` frees when this is dropped.
pub(super) struct Owned<D: Destroy> {
    pub(super) plugin: Plugin,
    pub(super) handle: Handle,
    destroy: fn(Handle) -> D,
}

// SAFETY: PJRT's objects may be used from any thread, and from several at once.
unsafe impl<D: Destroy> Send for Owned<D> {}
// SAFETY: as above.
unsafe impl<D: Destroy> Sync for Owned<D> {}

impl<D: Destroy> Owned<D> {
    /// `handle` must have just come from `plugin`.
    pub(super) fn new(plugin: Plugin, handle: Handle) -> Self {
        Self { plugin, handle, destroy: D::of }
    }
}

impl<D: Destroy> Drop for Owned<D> {
    fn drop(&mut self) {
        // SAFETY: nothing else frees the handle.
        drop(unsafe { self.plugin.call((self.destroy)(self.handle)) });
    }
}
