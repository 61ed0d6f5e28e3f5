//! Sends what burn has no operation for through its server, in order with its own operations.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::backend::{BackendTensor, DispatchDevice, DispatchKindConversion, DispatchTensor, Remote};
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_backend::tensor::FloatTensor;
use burn_ir::{CustomOpIr, HandleContainer, ScalarIr, TensorIr};
use burn_remote::{CustomOpClient, RemoteChannel};
use burn_router::{RouterChannel, RouterTensor};

use crate::router::{Address, Channel, Client, lock};

/// The name of the message that holds a ticket.
pub(crate) const BY_TICKET: &str = "ticket";

/// The server's tensors, by the ids that its client knows.
pub(crate) type Handles = HandleContainer<RouterTensor<Client>>;

type Work = Box<dyn FnOnce(&mut Handles, &Client) + Send>;

/// The server is in this process, so work waits here, and only its ticket travels. An update has thousands of tensors,
/// which are slow to send as bytes.
static IN_TRANSIT: Mutex<BTreeMap<u64, Work>> = Mutex::new(BTreeMap::new());

type RemoteClient = <RemoteChannel as RouterChannel>::Client;

pub(crate) struct Sender {
    device: Device,
    pub(crate) custom: CustomOpClient,
    plain: RemoteClient,
}

impl Sender {
    pub(crate) fn new(device: &Device) -> Self {
        let DispatchDevice::Remote(remote) = device.as_dispatch() else {
            unreachable!("a lazy device is remote")
        };
        let plain = burn_router::get_client::<RemoteChannel>(remote);
        Self { device: device.clone(), custom: CustomOpClient::new(remote), plain }
    }

    /// burn's fusion, where it is on, must see an operation's tensors to keep it in order.
    pub(crate) fn can_send_work() -> bool {
        TypeId::of::<FloatTensor<Remote>>() == TypeId::of::<RouterTensor<RemoteClient>>()
    }

    /// Has the server's thread do `work`, after the operations so far.
    pub(crate) fn send(&self, work: impl FnOnce(&mut Handles, &Client) + Send + 'static) {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        let ticket = TICKETS.fetch_add(1, Ordering::Relaxed);
        lock(&IN_TRANSIT).insert(ticket, Box::new(work));
        let scalars = vec![ScalarIr::UInt(ticket)];
        self.custom.register(CustomOpIr { id: BY_TICKET.into(), inputs: vec![], outputs: vec![], scalars });
    }

    /// Returns once the server has done all that was sent.
    pub(crate) fn wait(&self) {
        round_trip(&self.device);
    }

    /// Names a tensor that is still to be computed.
    pub(crate) fn output(&self, shape: Shape, dtype: DType) -> TensorIr {
        TensorIr::uninit(self.custom.create_empty_handle(), shape, dtype)
    }

    /// The caller's handle to an [`output`](Self::output), which sent work must register.
    pub(crate) fn handle(&self, output: &TensorIr) -> Tensor<1> {
        let mut handle =
            Some(RouterTensor::new(output.id, output.shape.clone(), output.dtype, self.plain.clone()));
        let handle = (&mut handle as &mut dyn Any).downcast_mut::<Option<FloatTensor<Remote>>>();
        Tensor::from_primitive::<Remote>(
            handle.and_then(Option::take).expect("work is not sent under fusion"),
        )
    }
}

/// The server handles requests in order, and this is the only one that runs no graph.
pub(crate) fn round_trip(device: &Device) {
    device.supports_dtype(DType::F32);
}

/// The server's tensors for those that [`input`] has named.
pub(crate) fn take(handles: &mut Handles, tensors: &[TensorIr]) -> Vec<RouterTensor<Client>> {
    tensors.iter().map(|tensor| handles.get_handle(&tensor.id, &tensor.status)).collect()
}

/// How the server knows a tensor without autodiff. That takes over this handle.
pub(crate) fn input(tensor: DispatchTensor) -> TensorIr {
    match <DispatchTensor as DispatchKindConversion<Remote>>::try_into_backend(tensor) {
        Ok(BackendTensor::Float(it) | BackendTensor::Int(it) | BackendTensor::Bool(it)) => it.into_ir(),
        _ => panic!("the inputs of an operation are on different devices"),
    }
}

/// The server's side.
pub(crate) fn receive(handles: &mut Handles, message: &CustomOpIr, address: &Address) {
    let [ScalarIr::UInt(ticket)] = message.scalars[..] else { unreachable!("it holds only the ticket") };
    let work = lock(&IN_TRANSIT).remove(&ticket).expect("work is stored before its ticket is sent");
    work(handles, &burn_router::get_client::<Channel>(address));
}
