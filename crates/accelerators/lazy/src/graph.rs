//! Recorded operations in a canonical form, so that two steps that do the same are equal.

use burn_ir::{IrVisitorMut, OperationIr, ScalarIr, TensorId, TensorIr, TensorStatus};
use fulmen_fused::Op;

use crate::tape::Recorded;
use crate::{FusedCall, HashMap, HashSet};

/// What one device does between two barriers.
///
/// Its tensors are numbered from 0 as they appear. Every `ScalarIr::Float` in it is hoisted: it holds an
/// index into [`Arguments::scalars`] and not a value, so a new learning rate is not a new graph.
#[derive(Clone, Debug, Hash, PartialEq)]
#[non_exhaustive]
pub struct Graph {
    /// The tensors that it reads and does not compute.
    pub inputs: Vec<TensorIr>,
    /// Its operations, in order. Each is needed for some output.
    pub nodes: Vec<Node>,
    /// The tensors that outlive it.
    pub outputs: Vec<TensorIr>,
    /// How many tensors it numbers.
    pub tensors: usize,
    /// How many scalars it takes.
    pub scalars: usize,
    /// How many keys it takes.
    pub keys: usize,
}

// The only floats that are not hoisted are the parameters of distributions. A NaN there is just a cache miss.
impl Eq for Graph {}

/// One operation of a graph.
#[derive(Clone, Debug, Hash, PartialEq)]
#[non_exhaustive]
pub struct Node {
    /// What it computes.
    pub operation: OperationIr,
    /// If it [draws](crate::Executor::draws), the index of its key in [`Arguments::keys`].
    pub key: Option<usize>,
    /// Whether it was [marked](crate::LazyDevice::as_update) as part of an optimizer's update.
    pub is_update: bool,
}

/// The host values that differ between runs of one graph.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Arguments {
    /// The values of the hoisted scalars.
    pub scalars: Vec<f64>,
    /// A seed for each operation that draws, derived from the device's seed and the draws since.
    pub keys: Vec<u64>,
}

/// A graph, with one step's tensors and arguments.
pub(crate) struct Call {
    pub(crate) graph: Graph,
    pub(crate) arguments: Arguments,
    pub(crate) inputs: Vec<TensorId>,
    pub(crate) outputs: Vec<TensorId>,
}

impl Call {
    /// `outlives` says whether anything after these operations may read a tensor.
    pub(crate) fn new(recorded: Vec<Recorded>, outlives: impl Fn(TensorId) -> bool) -> Self {
        let mut canon = Canonicalizer::default();
        let (mut graph_inputs, mut nodes, mut graph_outputs) = (Vec::new(), Vec::new(), Vec::new());
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for Recorded { mut operation, key, is_update } in without_dead(recorded, &outlives) {
            for input in operation.inputs() {
                if !canon.numbers.contains_key(&input.id) {
                    inputs.push(input.id);
                    graph_inputs.push(canon.of(input));
                }
            }
            for output in operation.outputs() {
                let tensor = canon.of(output);
                if outlives(output.id) {
                    outputs.push(output.id);
                    graph_outputs.push(tensor);
                }
            }
            operation.visit_mut(&mut canon);
            let index = key.map(|_| canon.arguments.keys.len());
            canon.arguments.keys.extend(key);
            nodes.push(Node { operation, key: index, is_update });
        }
        let Canonicalizer { numbers, arguments } = canon;
        let graph = Graph {
            inputs: graph_inputs,
            nodes,
            outputs: graph_outputs,
            tensors: numbers.len(),
            scalars: arguments.scalars.len(),
            keys: arguments.keys.len(),
        };
        Self { graph, arguments, inputs, outputs }
    }
}

fn without_dead(
    recorded: Vec<Recorded>,
    outlives: impl Fn(TensorId) -> bool,
) -> impl Iterator<Item = Recorded> {
    let mut is_read = HashSet::default();
    let is_alive = |Recorded { operation, .. }: &Recorded| {
        let is_alive = operation.outputs().any(|output| outlives(output.id) || is_read.contains(&output.id));
        if is_alive {
            is_read.extend(operation.inputs().map(|input| input.id));
        }
        is_alive
    };
    Vec::from_iter(recorded.into_iter().rev().filter(is_alive)).into_iter().rev()
}

#[derive(Default)]
struct Canonicalizer {
    numbers: HashMap<TensorId, TensorId>,
    arguments: Arguments,
}

impl Canonicalizer {
    fn of(&mut self, tensor: &TensorIr) -> TensorIr {
        let mut tensor = tensor.clone();
        self.visit_tensor_mut(&mut tensor);
        tensor
    }
}

impl IrVisitorMut for Canonicalizer {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        let next = TensorId::new(self.numbers.len() as u64);
        tensor.id = *self.numbers.entry(tensor.id).or_insert(next);
        tensor.status = TensorStatus::ReadOnly;
    }

    fn visit_scalar_mut(&mut self, scalar: &mut ScalarIr) {
        if let ScalarIr::Float(value) = scalar {
            let index = self.arguments.scalars.len();
            self.arguments.scalars.push(std::mem::replace(value, index as f64));
        }
    }
}

/// burn's name for an operation, such as `Matmul`.
pub fn name_of(operation: &OperationIr) -> String {
    if let Some(call) = FusedCall::of(operation) {
        let printed = format!("{:?}", call.op());
        // It prints as `Pass(Layer ..)`, or begins with its own name.
        let words = printed.split(|it: char| !it.is_alphanumeric());
        return match call.op() {
            Op::Forward(_) => words.skip(1).take(1).collect(),
            Op::Backward(_) => words.skip(1).take(1).chain(["Backward"]).collect(),
            _ => words.take(1).collect(),
        };
    }
    // It prints as `Family([type, ]Name(Fields { .. }))`.
    let printed = format!("{operation:?}");
    let name = printed.split('(').nth(1).and_then(|name| name.rsplit(' ').next());
    name.unwrap_or(&printed).to_owned()
}
