//! Starts cubecl's server for a GPU, which then lasts as long as the process.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use cubecl::client::Client;
use cubecl::cuda::CudaRuntime;
use cubecl::device::DeviceId;
use cubecl::ir::{ElemType, FloatKind};
use cubecl_runtime::runtime::Runtime;
use cubecl_runtime::server::{Server, ServerStorage};

type CudaServer = <CudaRuntime as Runtime>::Server;

const TF32: ElemType = ElemType::Float(FloatKind::TF32);

/// Starts the GPU at `index` unless it runs already, and says whether its f32 products may round to TF32.
pub(crate) fn start(index: usize, allows_tf32: bool) -> bool {
    static STARTED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    let id = DeviceId { type_id: 0, index_id: index as u16 };
    if started.insert(index) && !allows_tf32 {
        start_without_tf32::<CudaServer>(id);
    }
    Client::load::<CudaServer>(id).properties().supports_type(TF32)
}

/// burn has no setting for this. It rounds to TF32 wherever the device lists that type and it is faster.
fn start_without_tf32<S: ServerStorage>(id: DeviceId) {
    let server = S::init(id);
    let utilities = Server::utilities(&server);
    let mut properties = (*utilities.properties).clone();
    properties.features.types.elem.remove(&TF32);
    // SAFETY: the only other owner is `server`, which is on this thread, has no client yet and lends nothing.
    let utilities = unsafe { &mut *Arc::as_ptr(&utilities).cast_mut() };
    (utilities.properties_hash, utilities.properties) = (properties.checksum(), Arc::new(properties));
    // It fails if the program has used this GPU already, which the caller then sees.
    _ = Client::try_init(id, server);
}
