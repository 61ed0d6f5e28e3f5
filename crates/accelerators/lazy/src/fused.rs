//! Carries a fused operation through burn's server as one custom operation.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError, RwLock};

use burn::backend::{BackendTensor, DispatchDevice, DispatchKindConversion, DispatchTensor, Remote};
use burn::tensor::{Device, Tensor};
use burn_backend::tensor::FloatTensor;
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, ScalarIr, TensorIr};
use burn_remote::{CustomOpClient, RemoteChannel};
use burn_router::{RouterChannel, RouterClient, RouterTensor};
use fulmen_fused::{Kernels, Layer, Op, Operands, Spec};

use crate::router::{Address, Channel, Client, lock};

/// The names of the two messages: one with a call, and one with its ticket.
pub(crate) const WHOLE: &str = "fulmen";
pub(crate) const BY_TICKET: &str = "ticket";

/// All that there is to know of a call besides its tensors.
#[derive(PartialEq)]
struct Signature {
    op: Op,
    has_input: Vec<bool>,
    has_output: Vec<bool>,
}

/// The server is in this process, so a call needs to send only the index of its signature. Each new one means
/// another compiled graph, which takes far more memory.
static SIGNATURES: RwLock<Vec<&Signature>> = RwLock::new(Vec::new());

fn index_of(signature: Signature) -> usize {
    let mut known = SIGNATURES.write().unwrap_or_else(PoisonError::into_inner);
    known.iter().position(|&other| *other == signature).unwrap_or_else(|| {
        known.push(Box::leak(Box::new(signature)));
        known.len() - 1
    })
}

/// A fused operation in a graph.
pub struct FusedCall<'a> {
    signature: &'static Signature,
    tensors: &'a CustomOpIr,
}

impl<'a> FusedCall<'a> {
    /// Unless `operation` is one of burn's own.
    pub fn of(operation: &'a OperationIr) -> Option<Self> {
        let OperationIr::Custom(tensors) = operation else { return None };
        let [ScalarIr::UInt(index)] = tensors.scalars[..] else { return None };
        let signature = *SIGNATURES.read().unwrap_or_else(PoisonError::into_inner).get(index as usize)?;
        Some(Self { signature, tensors })
    }

    /// What it computes.
    pub fn op(&self) -> &'static Op {
        &self.signature.op
    }

    /// Its inputs, in their places.
    pub fn inputs(&self) -> Operands<&'a TensorIr> {
        in_places(&self.tensors.inputs, &self.signature.has_input)
    }

    /// Its outputs, in their places.
    pub fn outputs(&self) -> Operands<&'a TensorIr> {
        in_places(&self.tensors.outputs, &self.signature.has_output)
    }
}

fn in_places<T>(present: impl IntoIterator<Item = T>, is_present: &[bool]) -> Operands<T> {
    let mut present = present.into_iter();
    is_present.iter().map(|&is_present| if is_present { present.next() } else { None }).collect()
}

/// The calls that are on their way, by ticket. An update has thousands of tensors, which are slow to send as bytes.
static IN_TRANSIT: Mutex<BTreeMap<u64, CustomOpIr>> = Mutex::new(BTreeMap::new());

type RemoteClient = <RemoteChannel as RouterChannel>::Client;

/// The caller's side.
pub(crate) struct Sender {
    custom: CustomOpClient,
    plain: RemoteClient,
}

impl Sender {
    pub(crate) fn new(device: &Device) -> Self {
        let DispatchDevice::Remote(remote) = device.as_dispatch() else {
            unreachable!("a lazy device is remote")
        };
        Self { custom: CustomOpClient::new(remote), plain: burn_router::get_client::<RemoteChannel>(remote) }
    }

    fn send(&self, call: CustomOpIr) -> Vec<FloatTensor<Remote>> {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        let mut outputs = Vec::new();
        // With burn's fusion the tensors are of another type, and it must see them to keep the operations in order.
        let Some(plain) = (&mut outputs as &mut dyn Any).downcast_mut::<Vec<RouterTensor<RemoteClient>>>()
        else {
            return self.custom.register(call);
        };
        let handle = |it: &TensorIr| RouterTensor::new(it.id, it.shape.clone(), it.dtype, self.plain.clone());
        plain.extend(call.outputs.iter().map(handle));
        let ticket = TICKETS.fetch_add(1, Ordering::Relaxed);
        lock(&IN_TRANSIT).insert(ticket, call);
        self.custom.register(custom(BY_TICKET, ticket, Vec::new(), Vec::new()));
        outputs
    }
}

fn custom(name: &str, number: u64, inputs: Vec<TensorIr>, outputs: Vec<TensorIr>) -> CustomOpIr {
    CustomOpIr { id: name.to_owned(), inputs, outputs, scalars: vec![ScalarIr::UInt(number)] }
}

impl Kernels for Sender {
    fn has(&self, _: &Layer, _: &[Spec]) -> bool {
        true
    }

    fn call(&self, op: Op, inputs: Operands<DispatchTensor>, outputs: Operands<Spec>) -> Operands<Tensor<1>> {
        let has_input = inputs.iter().map(Option::is_some).collect();
        let has_output: Vec<_> = outputs.iter().map(Option::is_some).collect();
        let input =
            |tensor| match <DispatchTensor as DispatchKindConversion<Remote>>::try_into_backend(tensor) {
                Ok(BackendTensor::Float(it) | BackendTensor::Int(it) | BackendTensor::Bool(it)) => {
                    it.into_ir()
                }
                _ => panic!("the inputs of {op:?} are on different devices"),
            };
        let output =
            |Spec { shape, dtype }| TensorIr::uninit(self.custom.create_empty_handle(), shape, dtype);
        let inputs = inputs.into_iter().flatten().map(input).collect();
        let outputs = outputs.into_iter().flatten().map(output).collect();
        let index = index_of(Signature { op, has_input, has_output: has_output.clone() });
        let outputs = self.send(custom(WHOLE, index as u64, inputs, outputs));
        in_places(outputs.into_iter().map(Tensor::from_primitive::<Remote>), &has_output)
    }
}

type Handles = HandleContainer<RouterTensor<Client>>;

/// The server's side, which hands the call to the recorder.
pub(crate) fn receive(handles: &mut Handles, call: &CustomOpIr, address: &Address) {
    let client = burn_router::get_client::<Channel>(address);
    let inputs =
        call.inputs.iter().map(|input| handles.get_handle(&input.id, &input.status).into_ir()).collect();
    let output = |it: &TensorIr| TensorIr::uninit(client.create_empty_handle(), it.shape.clone(), it.dtype);
    let outputs = call.outputs.iter().map(output).collect();
    let recorded = CustomOpIr { id: String::new(), inputs, outputs, scalars: call.scalars.clone() };
    for (output, tensor) in call.outputs.iter().zip(client.register(OperationIr::Custom(recorded))) {
        handles.register_handle(output.id, tensor);
    }
}

pub(crate) fn receive_by_ticket(handles: &mut Handles, message: &CustomOpIr, address: &Address) {
    let [ScalarIr::UInt(ticket)] = message.scalars[..] else { unreachable!("it holds only the ticket") };
    let call = lock(&IN_TRANSIT).remove(&ticket).expect("a call is stored before its ticket is sent");
    receive(handles, &call, address);
}
