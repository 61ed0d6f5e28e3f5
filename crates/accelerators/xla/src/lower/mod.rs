//! Lowers burn's operations to StableHLO.
//!
//! Arithmetic on 16-bit floats is written in f32 and rounded once for each of burn's operations, as Flex
//! does it. XLA fuses the conversions away.

mod activations;
mod base;
mod convolution;
mod donation;
mod fused;
mod indexing;
mod layers;
mod numeric;
mod pooling;
mod products;
mod random;
mod support;

use anyhow::{Result, bail};
use burn::tensor::{DType, TensorData};
use fulmen_lazy::ir::{OperationIr, ScalarIr, TensorIr};
use fulmen_lazy::{Arguments, FusedCall, Graph, Node, name_of};
pub(crate) use fused::cudnn_calls;
pub(crate) use support::has_lowering;

use crate::hlo::{Fold, Function, Target, Value, list};

/// A module whose `main` takes the graph's inputs and then those of its [`Extras`].
pub(crate) fn lower(graph: &Graph, target: Target) -> Result<String> {
    let function = Function::new(target);
    let extras = Extras::of(graph);
    let mut scope = Scope {
        function: &function,
        values: vec![None; graph.tensors],
        origins: vec![None; graph.tensors],
        scalars: extras.scalars.map(|dtype| function.declare(&[graph.scalars], dtype)),
        keys: extras.has_keys.then(|| function.declare(&[graph.keys, 2, 2], DType::U32)),
    };
    let mut parameters = Vec::new();
    for (input, donated_to) in graph.inputs.iter().zip(donation::donations(graph)) {
        let parameter = function.declare(&input.shape, input.dtype);
        scope.define(input, parameter);
        parameters.push((parameter, donated_to));
    }
    parameters.extend([scope.scalars, scope.keys].into_iter().flatten().map(|extra| (extra, None)));
    for node in &graph.nodes {
        let Some(results) = scope.lower(node) else {
            bail!("`{}` has no lowering", name_of(&node.operation))
        };
        for (output, result) in node.operation.outputs().zip(results) {
            scope.define(output, result);
            scope.origins[output.id.value() as usize] = Some(&node.operation);
        }
    }
    let results: Vec<_> = graph.outputs.iter().map(|output| scope.get(output)).collect();
    Ok(function.module(&parameters, &results, 1))
}

/// A module that sums each of `tensors` over the replicas.
pub(crate) fn all_reduce(tensors: &[TensorIr], replicas: usize) -> String {
    let function = Function::default();
    let parameters: Vec<_> =
        tensors.iter().map(|tensor| (function.declare(&tensor.shape, tensor.dtype), None)).collect();
    let sum = |&(part, _): &(Value, _)| {
        let tail = format!(
            "{} {{replica_groups = dense<[[{}]]> : tensor<1x{replicas}xi64>}}",
            function.region(part.dtype(), |left, right| Fold::Sum.combine(left, right)),
            list(0..replicas)
        );
        function.emit("all_reduce", &[part], &tail, &part.shape(), part.dtype())
    };
    function.module(&parameters, &Vec::from_iter(parameters.iter().map(sum)), replicas)
}

/// The parameters that carry a graph's [`Arguments`]: all its scalars in one tensor, and all its keys in another.
#[derive(Clone, Copy)]
pub(crate) struct Extras {
    scalars: Option<DType>,
    has_keys: bool,
}

impl Extras {
    pub(crate) fn of(graph: &Graph) -> Self {
        // A TPU only emulates f64.
        let mut tensors = graph.nodes.iter().flat_map(|node| node.operation.nodes());
        let dtype = if tensors.any(|tensor| tensor.dtype == DType::F64) { DType::F64 } else { DType::F32 };
        Self { scalars: (graph.scalars > 0).then_some(dtype), has_keys: graph.keys > 0 }
    }

    pub(crate) fn pack(
        self,
        Arguments { scalars, keys, .. }: &Arguments,
    ) -> impl Iterator<Item = TensorData> {
        let scalars = self.scalars.map(|dtype| TensorData::from(scalars.as_slice()).convert_dtype(dtype));
        let keys = self.has_keys.then(|| {
            TensorData::new(keys.iter().flat_map(|&key| random::state(key)).collect(), [keys.len(), 2, 2])
        });
        scalars.into_iter().chain(keys)
    }
}

/// The StableHLO values of the graph's arguments, and of the tensors that have been lowered so far.
struct Scope<'f> {
    function: &'f Function,
    values: Vec<Option<Value<'f>>>,
    origins: Vec<Option<&'f OperationIr>>,
    scalars: Option<Value<'f>>,
    keys: Option<Value<'f>>,
}

/// A value for each of an operation's outputs, if it has a lowering.
type Lowered<'f> = Option<Vec<Value<'f>>>;

impl<'f> Scope<'f> {
    fn lower(&self, Node { operation, key, .. }: &Node) -> Lowered<'f> {
        use OperationIr as Op;
        if let Some(key) = key {
            return self.random(operation, self.keys?.at(*key));
        }
        match operation {
            Op::BaseFloat(op) | Op::BaseInt(op) | Op::BaseBool(op) => self.base(op),
            Op::NumericFloat(_, op) | Op::NumericInt(_, op) => self.numeric(op),
            Op::Float(_, op) => self.float(op),
            Op::Int(op) => self.int(op),
            Op::Bool(op) => self.bool(op),
            Op::Activation(op) => self.activation(op),
            Op::Module(op) => self.layer(op).or_else(|| self.convolution(op)).or_else(|| self.pooling(op)),
            Op::Custom(_) => Some(self.fused(&FusedCall::of(operation)?)),
            Op::Init(_) | Op::Drop(_) | Op::Distributed(_) => None,
        }
    }

    /// Reshapes and casts the value to fit the tensor, so a lowering need not.
    fn define(&mut self, tensor: &TensorIr, value: Value<'f>) {
        self.values[tensor.id.value() as usize] = Some(value.reshape(&tensor.shape).cast(tensor.dtype));
    }

    fn get(&self, tensor: &TensorIr) -> Value<'f> {
        self.values[tensor.id.value() as usize].expect("a graph defines each tensor before it reads it")
    }

    /// The operation that computed the tensor, unless it is an input.
    fn origin(&self, tensor: &TensorIr) -> Option<&'f OperationIr> {
        self.origins[tensor.id.value() as usize]
    }

    /// The tensor, in f32 if it has 16 bits.
    fn wide(&self, tensor: &TensorIr) -> Value<'f> {
        self.get(tensor).widen()
    }

    fn scalar(&self, scalar: ScalarIr) -> Value<'f> {
        let integer = |digits: String, dtype| self.function.constant(&digits, &[], dtype);
        match scalar {
            ScalarIr::Float(index) => self.scalars.expect("the graph counts its scalars").at(index as usize),
            ScalarIr::Int(value) => integer(value.to_string(), DType::I64),
            ScalarIr::UInt(value) => integer(value.to_string(), DType::U64),
            ScalarIr::Bool(value) => integer(u8::from(value).to_string(), DType::U8),
        }
    }
}
