//! Carries a fused operation through burn's server as one custom operation.

use std::sync::{Arc, PoisonError, RwLock};

use burn::backend::{DispatchTensor, Remote};
use burn::tensor::{Device, Tensor};
use burn_ir::{CustomOpIr, OperationIr, ScalarIr, TensorIr};
use burn_router::{RouterClient, RouterTensor};
use fulmen_fused::{Kernels, Layer, Op, Operands, Spec, Tracer};

use crate::router::{Address, Channel, Client};
use crate::sender::{Handles, Sender, input, take};
use crate::tracer::Traces;

/// The name of the message that holds a whole call.
pub(crate) const WHOLE: &str = "fulmen";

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
pub(crate) struct LazyKernels {
    sender: Arc<Sender>,
    traces: Traces,
}

impl LazyKernels {
    pub(crate) fn new(device: &Device) -> Self {
        let sender = Arc::new(Sender::new(device));
        Self { traces: Traces::new(sender.clone()), sender }
    }
}

impl Kernels for LazyKernels {
    fn has(&self, _: &Layer, _: &[Spec]) -> bool {
        true
    }

    fn call(&self, op: Op, inputs: Operands<DispatchTensor>, outputs: Operands<Spec>) -> Operands<Tensor<1>> {
        let has_input = inputs.iter().map(Option::is_some).collect();
        let has_output: Vec<_> = outputs.iter().map(Option::is_some).collect();
        let index = index_of(Signature { op, has_input, has_output: has_output.clone() });
        let call = CustomOpIr {
            id: WHOLE.to_owned(),
            inputs: inputs.into_iter().flatten().map(input).collect(),
            outputs: outputs.into_iter().flatten().map(|it| self.sender.output(it.shape, it.dtype)).collect(),
            scalars: vec![ScalarIr::UInt(index as u64)],
        };
        if !Sender::can_send_work() {
            let outputs = self.sender.custom.register(call).into_iter().map(Tensor::from_primitive::<Remote>);
            return in_places(outputs, &has_output);
        }
        let outputs = in_places(call.outputs.iter().map(|output| self.sender.handle(output)), &has_output);
        self.sender.send(move |handles, client| record(handles, &call, client));
        outputs
    }

    fn tracer(&self) -> Option<&dyn Tracer> {
        Sender::can_send_work().then_some(&self.traces)
    }
}

/// The server's side of a [`WHOLE`] call.
pub(crate) fn receive(handles: &mut Handles, call: &CustomOpIr, address: &Address) {
    record(handles, call, &burn_router::get_client::<Channel>(address));
}

fn record(handles: &mut Handles, call: &CustomOpIr, client: &Client) {
    let inputs = take(handles, &call.inputs).into_iter().map(RouterTensor::into_ir).collect();
    let output = |it: &TensorIr| TensorIr::uninit(client.create_empty_handle(), it.shape.clone(), it.dtype);
    let outputs = call.outputs.iter().map(output).collect();
    let recorded = CustomOpIr { id: String::new(), inputs, outputs, scalars: call.scalars.clone() };
    for (output, tensor) in call.outputs.iter().zip(client.register(OperationIr::Custom(recorded))) {
        handles.register_handle(output.id, tensor);
    }
}
