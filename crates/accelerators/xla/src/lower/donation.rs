//! Chooses the outputs that take over the memory of inputs.

use fulmen_fused::{Op, Operands, Update};
use fulmen_lazy::ir::TensorIr;
use fulmen_lazy::{FusedCall, Graph};

/// For each input, the index of the output that it is donated to, in any run that can spare it.
///
/// Any output of the same type would do, but XLA must copy if the input is still needed when that output is
/// written. So each input goes to the output that is computed from it, found by following the first operand
/// of each operation. That pairs an old weight or moment with its new value.
pub(super) fn donations(graph: &Graph) -> Vec<Option<usize>> {
    let number = |tensor: &TensorIr| tensor.id.value() as usize;
    let mut ancestors = vec![None; graph.tensors];
    for (index, input) in graph.inputs.iter().enumerate() {
        ancestors[number(input)] = Some(index);
    }
    for operation in graph.nodes.iter().map(|node| &node.operation) {
        if let Some(call) =
            FusedCall::of(operation).filter(|call| !matches!(call.op(), Op::Forward(_) | Op::Backward(_)))
        {
            for (old, new) in old_values(&call).into_iter().zip(call.outputs()) {
                new.into_iter()
                    .for_each(|new| ancestors[number(new)] = old.and_then(|old| ancestors[number(old)]));
            }
            continue;
        }
        for output in operation.outputs() {
            let is_as_large = |input: &&TensorIr| input.shape.num_elements() == output.shape.num_elements();
            ancestors[number(output)] =
                operation.inputs().filter(is_as_large).find_map(|input| ancestors[number(input)]);
        }
    }
    let mut donations = vec![None; graph.inputs.len()];
    for (index, output) in graph.outputs.iter().enumerate() {
        let fits = |&ancestor: &usize| {
            let input = &graph.inputs[ancestor];
            (&input.shape, input.dtype) == (&output.shape, output.dtype)
        };
        if let Some(ancestor) = ancestors[number(output)].filter(fits) {
            donations[ancestor] = Some(index);
        }
    }
    donations
}

/// For an operation on many tensors, the input that each output is the next value of.
fn old_values<'a>(call: &FusedCall<'a>) -> Operands<&'a TensorIr> {
    let inputs = call.inputs();
    match call.op() {
        Op::Accumulate => inputs.into_iter().step_by(2).collect(),
        Op::Update(_) => inputs[Update::SHARED_INPUTS..]
            .chunks(Update::INPUTS)
            .flat_map(|it| &it[..Update::OUTPUTS])
            .copied()
            .collect(),
        _ => Vec::new(),
    }
}
