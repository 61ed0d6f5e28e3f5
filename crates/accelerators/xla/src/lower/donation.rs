//! Chooses the outputs that take over the memory of inputs.

use fulmen_lazy::Graph;
use fulmen_lazy::ir::TensorIr;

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
