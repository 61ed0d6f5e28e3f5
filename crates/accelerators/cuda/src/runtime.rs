//! Starts cubecl's server for a GPU, which then lasts as long as the process.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use cubecl::client::Client;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::cuda::CudaRuntime;
use cubecl::device::DeviceId;
use cubecl::ir::{ElemType, FloatKind};
use cubecl_runtime::runtime::Runtime;
use cubecl_runtime::server::{Server, ServerStorage};
use cudarc::nvrtc::sys as nvrtc;

use crate::driver::{Gpu, Version};

type CudaServer = <CudaRuntime as Runtime>::Server;

const TF32: ElemType = ElemType::Float(FloatKind::TF32);

/// For each GPU that a trainer has opened, whether it was the first to use it.
static STARTED: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());

/// Starts the GPU at `index` unless it runs already, and says whether its f32 products may round to TF32.
pub(crate) fn start(index: usize, gpu: &Gpu, allows_tf32: bool) -> bool {
    let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    if started.is_empty() {
        configure(gpu, allows_tf32);
    }
    let id = DeviceId { type_id: 0, index_id: index as u16 };
    started.entry(index).or_insert_with(|| start_server::<CudaServer>(id, allows_tf32));
    Client::load::<CudaServer>(id).properties().supports_type(TF32)
}

/// Whether all threads' work for an open GPU runs in the order in which it was queued.
pub(crate) fn has_one_stream(index: usize) -> bool {
    STARTED.lock().unwrap_or_else(PoisonError::into_inner).get(&index) == Some(&true)
}

fn configure(gpu: &Gpu, allows_tf32: bool) {
    let mut config = CubeClRuntimeConfig::get().as_ref().clone();
    // cubecl gives each thread a stream, which waits for another's allocations and not for its writes in place.
    config.streaming.max_streams = 1;
    // cubecl files autotuning's results under the device's index alone, and hosts cannot share its database.
    if config.environment.name == CubeClRuntimeConfig::default().environment.name {
        let (system, products) = (rustix::system::uname(), if allows_tf32 { "tf32" } else { "f32" });
        config.environment.name =
            format!("fulmen-{}-{}-{products}", system.nodename().to_string_lossy(), gpu.name);
        config.compilation.cache = true;
        config.on_loaded();
    }
    *CubeClRuntimeConfig::storage().lock() = Some(Arc::new(config));
}

/// burn has a setting for neither change. It rounds to TF32 wherever the device lists that type and it is faster. And
/// it copies between GPUs through an NCCL of its own if it finds one, which has no timeout.
///
/// It gives `false` if the program has used this GPU already.
fn start_server<S: ServerStorage>(id: DeviceId, allows_tf32: bool) -> bool {
    let server = S::init(id);
    let utilities = Server::utilities(&server);
    let mut properties = (*utilities.properties).clone();
    if !allows_tf32 {
        properties.features.types.elem.remove(&TF32);
    }
    // SAFETY: the only other owner is `server`, which is on this thread, has no client yet and lends nothing.
    let utilities = unsafe { &mut *Arc::as_ptr(&utilities).cast_mut() };
    (utilities.properties_hash, utilities.properties) = (properties.checksum(), Arc::new(properties));
    utilities.server_comm_enabled = false;
    Client::try_init(id, server).is_ok()
}

/// The version of NVRTC, if there is one.
pub(crate) fn nvrtc() -> Option<Version> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: NVRTC's initializers are sound to run, and the pointers are valid.
    let is_there = unsafe {
        nvrtc::is_culib_present() && nvrtc::nvrtcVersion(&raw mut major, &raw mut minor).result().is_ok()
    };
    is_there.then_some(Version { major: major as u32, minor: minor as u32 })
}
