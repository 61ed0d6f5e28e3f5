//! Carries a fused operation through burn's server as one custom operation.

use std::sync::{PoisonError, RwLock};

use burn::backend::{BackendTensor, DispatchDevice, DispatchKindConversion, DispatchTensor, Remote};
use burn::tensor::{Device, Tensor};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, ScalarIr, TensorIr};
use burn_remote::CustomOpClient;
use burn_router::{RouterClient, RouterTensor};
use fulmen_fused::{Kernels, Layer, Op, Operands, Spec};

use crate::router::{Address, Channel, Client};

/// The name of every such operation.
pub(crate) const NAME: &str = "fulmen";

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

/// The caller's side.
pub(crate) struct Sender(CustomOpClient);

impl Sender {
    pub(crate) fn new(device: &Device) -> Self {
        let DispatchDevice::Remote(remote) = device.as_dispatch() else {
            unreachable!("a lazy device is remote")
        };
        Self(CustomOpClient::new(remote))
    }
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
        let output = |Spec { shape, dtype }| TensorIr::uninit(self.0.create_empty_handle(), shape, dtype);
        let inputs = inputs.into_iter().flatten().map(input).collect();
        let outputs = outputs.into_iter().flatten().map(output).collect();
        let index = index_of(Signature { op, has_input, has_output: has_output.clone() });
        let call =
            CustomOpIr { id: NAME.to_owned(), inputs, outputs, scalars: vec![ScalarIr::UInt(index as u64)] };
        in_places(self.0.register(call).into_iter().map(Tensor::from_primitive::<Remote>), &has_output)
    }
}

/// The server's side, which hands the call to the recorder.
pub(crate) fn receive(
    handles: &mut HandleContainer<RouterTensor<Client>>,
    call: &CustomOpIr,
    address: &Address,
) {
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
