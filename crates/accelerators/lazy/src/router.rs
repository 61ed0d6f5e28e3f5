//! A recorder as a burn backend.

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use burn_backend::{
    DType, DTypeUsage, DTypeUsageSet, Device, DeviceId, DeviceOps, DeviceSettings, ExecutionError, Shape,
    TensorData,
};
use burn_flex::FlexDevice;
use burn_ir::{GraphBindings, GraphId, OperationIr, TensorId, TensorIr};
use burn_router::{MultiBackendBridge, RouterChannel, RouterClient, RouterTensor};

use crate::recorder::DynRecorder;
use crate::tape::Tape;

/// burn makes a device from its id alone, so the recorders must be found by number.
static RECORDERS: Mutex<Vec<SharedRecorder>> = Mutex::new(Vec::new());

const NEVER_FUSED: &str = "only fusion sends this, and the served backend has none";

#[derive(Clone)]
pub(crate) struct SharedRecorder(Arc<Mutex<Box<dyn DynRecorder>>>);

impl SharedRecorder {
    /// Also gives the addresses of its `devices`.
    pub(crate) fn register(recorder: Box<dyn DynRecorder>, devices: usize) -> Result<(Self, Vec<Address>)> {
        let mut recorders = lock(&RECORDERS);
        let number = u16::try_from(recorders.len()).context("this process has made too many lazy devices")?;
        let addresses = (0..u16::try_from(devices)?).map(|device| Address { recorder: number, device });
        Ok((recorders.push_mut(Self(Arc::new(Mutex::new(recorder)))).clone(), addresses.collect()))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Box<dyn DynRecorder>> {
        lock(&self.0)
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Address {
    recorder: u16,
    device: u16,
}

impl Device for Address {
    fn from_id(id: DeviceId) -> Self {
        Self { recorder: id.type_id, device: id.index_id }
    }

    fn to_id(&self) -> DeviceId {
        DeviceId::new(self.recorder, self.device)
    }
}

impl DeviceOps for Address {
    /// Flex's defaults, so that tensors move to and from Flex with no conversion.
    fn defaults(&self) -> DeviceSettings {
        FlexDevice.defaults()
    }
}

#[derive(Clone)]
pub(crate) struct Channel;

impl RouterChannel for Channel {
    type Device = Address;
    type Bridge = Self;
    type Client = Client;

    fn name(_: &Address) -> String {
        "lazy".to_owned()
    }

    fn init_client(&address: &Address) -> Client {
        Client { address, recorder: lock(&RECORDERS)[usize::from(address.recorder)].clone() }
    }

    fn get_tensor_handle(tensor: &TensorIr, _: &Client) -> TensorIr {
        tensor.clone()
    }

    fn register_tensor(
        client: &Client,
        source: TensorIr,
        shape: Shape,
        dtype: DType,
    ) -> RouterTensor<Client> {
        let copy = client.create_empty_handle();
        client.recorder.lock().receive(client.index(), source, copy);
        RouterTensor::new(copy, shape, dtype, client.clone())
    }
}

/// A server's devices share one recorder, so a tensor's id means the same on all of them.
impl MultiBackendBridge for Channel {
    type TensorHandle = TensorIr;
    type Device = Address;

    fn change_backend_float(tensor: TensorIr, _: Shape, _: &Address) -> TensorIr {
        tensor
    }

    fn change_backend_int(tensor: TensorIr, _: Shape, _: &Address) -> TensorIr {
        tensor
    }

    fn change_backend_bool(tensor: TensorIr, _: Shape, _: &Address) -> TensorIr {
        tensor
    }
}

#[derive(Clone)]
pub(crate) struct Client {
    address: Address,
    recorder: SharedRecorder,
}

impl Client {
    pub(crate) fn index(&self) -> usize {
        self.address.device.into()
    }

    pub(crate) fn with_tape<T>(&self, work: impl FnOnce(&mut Tape) -> T) -> T {
        work(self.recorder.lock().tape(self.index()))
    }

    /// Dropping a tensor takes this lock too.
    pub(crate) fn recorder(&self) -> MutexGuard<'_, Box<dyn DynRecorder>> {
        self.recorder.lock()
    }
}

fn for_burn(error: anyhow::Error) -> ExecutionError {
    ExecutionError::with_context(format!("{error:#}"))
}

impl RouterClient for Client {
    type Device = Address;

    fn register_op(&self, operation: OperationIr) {
        let mut recorder = self.recorder();
        recorder.record(self.index(), operation);
        recorder.flush_if_long(self.index());
    }

    fn read_tensor_async(
        &self,
        tensor: TensorIr,
    ) -> Pin<Box<dyn Future<Output = Result<TensorData, ExecutionError>> + Send>> {
        Box::pin(std::future::ready(self.recorder.lock().read(&tensor).map_err(for_burn)))
    }

    fn sync(&self) -> Result<(), ExecutionError> {
        self.recorder.lock().sync().map_err(for_burn)
    }

    /// burn flushes after each all-reduce, and running then would cut the step into a graph for each tensor.
    fn flush(&self) {}

    fn create_empty_handle(&self) -> TensorId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        TensorId::new(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    fn register_tensor_data(&self, data: TensorData) -> RouterTensor<Self> {
        let (id, shape, dtype) = (self.create_empty_handle(), data.shape().clone(), data.dtype());
        self.recorder.lock().create(self.index(), id, data);
        RouterTensor::new(id, shape, dtype, self.clone())
    }

    fn device(&self) -> Address {
        self.address
    }

    fn seed(&self, seed: u64) {
        self.with_tape(|tape| tape.seed_or_trace(seed));
    }

    fn dtype_usage(&self, dtype: DType) -> DTypeUsageSet {
        if self.recorder.lock().has_dtype(dtype) {
            DTypeUsage::Storage | DTypeUsage::Arithmetic
        } else {
            DTypeUsageSet::empty()
        }
    }

    fn register_and_execute_graph(&self, _: GraphId, _: Vec<OperationIr>, _: GraphBindings) {
        unreachable!("{NEVER_FUSED}")
    }

    fn execute_graph(&self, _: GraphId, _: GraphBindings) {
        unreachable!("{NEVER_FUSED}")
    }

    fn register_alias(&self, _: TensorId, _: TensorId) {
        unreachable!("{NEVER_FUSED}")
    }
}
