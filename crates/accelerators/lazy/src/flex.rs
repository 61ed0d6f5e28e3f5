//! Runs one operation on burn's CPU backend.

use anyhow::{Context, Result};
use burn::tensor::TensorData;
use burn_flex::{Flex, FlexDevice};
use burn_ir::{IrVisitorMut, OperationIr, TensorId, TensorIr, TensorStatus};
use burn_router::TensorInterpreter;

/// Computes `operation` on Flex, from a value for each of its inputs, in their order.
///
/// A random operation draws from Flex's own generator. Bad input panics, as it does on Flex.
pub fn run_on_flex(operation: &OperationIr, inputs: Vec<TensorData>) -> Result<Vec<TensorData>> {
    let mut interpreter = TensorInterpreter::<Flex>::new(FlexDevice);
    let ids: Vec<_> = operation.inputs().map(|input| input.id).collect();
    ids.iter().zip(inputs).for_each(|(&id, data)| interpreter.register_tensor_data_id(id, data));
    let mut operation = operation.clone();
    operation.visit_mut(&mut SetInputStatus(&ids));
    let outputs: Vec<_> = operation.outputs().cloned().collect();
    interpreter.register_op(operation);
    let read = |output| {
        let reading = interpreter.read_tensor_async(TensorIr { status: TensorStatus::ReadWrite, ..output });
        Ok(burn_backend::try_read_sync(reading).context("Flex did not answer")??)
    };
    outputs.into_iter().map(read).collect()
}

/// Lets the operation consume each input, so that Flex can work in place, unless it takes that one twice.
struct SetInputStatus<'a>(&'a [TensorId]);

impl IrVisitorMut for SetInputStatus<'_> {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        tensor.status = match self.0.iter().filter(|&&id| id == tensor.id).count() {
            0 => TensorStatus::NotInit,
            1 => TensorStatus::ReadWrite,
            _ => TensorStatus::ReadOnly,
        };
    }
}
