//! Runs a graph one operation at a time on the CPU, with an IPU's rounding and within its memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use burn::tensor::{DType, TensorData};
use fulmen_lazy::ir::{
    BaseOperationIr as Base, FloatOperationIr, IrVisitorMut, NumericOperationIr, OperationIr as Op,
    RandomOpIr, ScalarIr, TensorIr,
};
use fulmen_lazy::{Arguments, Executor, Graph, Node, is_random, mix, run_on_flex};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::IpuConfig;
use crate::memory::{Allocation, Chip};
use crate::rounding::round;

/// Its clones are the same IPUs.
#[derive(Clone)]
pub(crate) struct Simulator {
    pub(crate) config: IpuConfig,
    pub(crate) chips: Vec<Arc<Chip>>,
    pub(crate) rounds_at_random: Arc<AtomicBool>,
}

#[derive(Clone)]
pub(crate) struct Buffer {
    data: Arc<TensorData>,
    allocation: Arc<Allocation>,
}

pub(crate) struct Program {
    graph: Graph,
    /// For each tensor, the node after which it is freed. An output has none.
    last_uses: Vec<Option<usize>>,
}

fn number(tensor: &TensorIr) -> usize {
    tensor.id.value() as usize
}

impl Simulator {
    fn store(&self, data: impl Into<Arc<TensorData>>, device: usize) -> Result<Buffer> {
        let data = data.into();
        let allocation = Arc::new(Allocation::remote(&self.chips[device], data.as_bytes().len()));
        if !self.config.remote_buffers {
            allocation.move_on_chip()?;
        }
        Ok(Buffer { data, allocation })
    }

    fn run_node(
        &self,
        node: &Node,
        inputs: &[Buffer],
        device: usize,
        arguments: &Arguments,
    ) -> Result<Vec<Buffer>> {
        let values = self.compute(node, inputs.iter().map(|input| (*input.data).clone()), arguments)?;
        if let Op::BaseFloat(Base::Reshape(_)) = node.operation {
            let view = |data| Buffer { data: Arc::new(data), allocation: inputs[0].allocation.clone() };
            return Ok(values.into_iter().map(view).collect());
        }
        let outputs: Vec<_> =
            values.into_iter().map(|data| self.store(data, device)).collect::<Result<_>>()?;
        // What only the update touches is the optimizer's state, and that may stay in remote buffers.
        if !node.is_update {
            inputs.iter().chain(&outputs).try_for_each(|buffer| buffer.allocation.move_on_chip())?;
        }
        Ok(outputs)
    }

    fn compute(
        &self,
        Node { operation, key, .. }: &Node,
        inputs: impl Iterator<Item = TensorData>,
        arguments: &Arguments,
    ) -> Result<Vec<TensorData>> {
        let key = key.map(|index| arguments.keys[index]);
        if let (
            Op::Float(_, FloatOperationIr::Random(op)) | Op::NumericInt(_, NumericOperationIr::IntRandom(op)),
            Some(key),
        ) = (operation, key)
        {
            return Ok(vec![draw(op, key)]);
        }
        let widens = !only_moves(operation);
        let mut concrete = operation.clone();
        concrete.visit_mut(&mut Concrete { scalars: &arguments.scalars, widens });
        let widen = |data: TensorData| {
            if widens && data.dtype() == DType::F16 { data.convert::<f32>() } else { data }
        };
        let narrow = |(exact, output): (TensorData, &TensorIr)| {
            if exact.dtype() == output.dtype {
                return Ok(exact);
            }
            let key = key.map(|key| mix(key, self.config.seed));
            Ok(TensorData::new(round(exact.as_slice()?, key, self.config.overflow), output.shape.clone()))
        };
        let exact = run_on_flex(&concrete, inputs.map(widen).collect())?;
        exact.into_iter().zip(operation.outputs()).map(narrow).collect()
    }
}

/// Whether `operation` only moves elements, and so has nothing to round.
fn only_moves(operation: &Op) -> bool {
    matches!(operation, Op::BaseFloat(op) if !matches!(op, Base::Cast(_) | Base::Scatter(_) | Base::ScatterNd(_) | Base::SelectAssign(_)))
}

/// Uses a generator seeded by `key`, because Flex's is shared by the whole process.
fn draw(RandomOpIr { out, distribution }: &RandomOpIr, key: u64) -> TensorData {
    let (shape, generator) = (out.shape.clone(), &mut ChaCha8Rng::seed_from_u64(key));
    let data = if out.dtype.is_float() {
        TensorData::random::<f32, _, _>(shape, *distribution, generator)
    } else {
        TensorData::random::<i64, _, _>(shape, *distribution, generator)
    };
    data.convert_dtype(out.dtype)
}

/// Puts the hoisted scalars back, and may turn f16 into f32.
struct Concrete<'a> {
    scalars: &'a [f64],
    widens: bool,
}

impl IrVisitorMut for Concrete<'_> {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        if self.widens && tensor.dtype == DType::F16 {
            tensor.dtype = DType::F32;
        }
    }

    fn visit_scalar_mut(&mut self, scalar: &mut ScalarIr) {
        if let ScalarIr::Float(index) = scalar {
            *index = self.scalars[*index as usize];
        }
    }
}

impl Executor for Simulator {
    type Buffer = Buffer;
    type Program = Program;

    fn devices(&self) -> usize {
        self.chips.len()
    }

    fn has_dtype(&self, dtype: DType) -> bool {
        matches!(dtype, DType::F32 | DType::F16) || dtype.is_int() || dtype.is_uint() || dtype.is_bool()
    }

    fn can_run(&self, _: &Op) -> bool {
        true
    }

    fn draws(&self, operation: &Op) -> bool {
        let rounds =
            || !only_moves(operation) && operation.outputs().any(|output| output.dtype == DType::F16);
        is_random(operation) || (self.rounds_at_random.load(Relaxed) && rounds())
    }

    fn compile(&mut self, graph: &Graph) -> Result<Program> {
        let mut last_uses = vec![None; graph.tensors];
        for (index, node) in graph.nodes.iter().enumerate() {
            node.operation.nodes().into_iter().for_each(|tensor| last_uses[number(tensor)] = Some(index));
        }
        graph.outputs.iter().for_each(|output| last_uses[number(output)] = None);
        Ok(Program { graph: graph.clone(), last_uses })
    }

    fn run(
        &mut self,
        Program { graph, last_uses }: &Program,
        device: usize,
        inputs: Vec<Buffer>,
        arguments: &Arguments,
    ) -> Result<Vec<Buffer>> {
        let mut live = vec![None; graph.tensors];
        let get = |live: &[Option<Buffer>], tensor| {
            live[number(tensor)].clone().expect("it is before its last use")
        };
        graph.inputs.iter().zip(inputs).for_each(|(input, buffer)| live[number(input)] = Some(buffer));
        for (index, node) in graph.nodes.iter().enumerate() {
            let operands: Vec<_> = node.operation.inputs().map(|input| get(&live, input)).collect();
            let results = self.run_node(node, &operands, device, arguments)?;
            node.operation
                .outputs()
                .zip(results)
                .for_each(|(output, buffer)| live[number(output)] = Some(buffer));
            let touched = node.operation.nodes().into_iter().map(number);
            touched.filter(|&tensor| last_uses[tensor] == Some(index)).for_each(|tensor| live[tensor] = None);
        }
        Ok(graph.outputs.iter().map(|output| get(&live, output)).collect())
    }

    fn all_reduce(
        &mut self,
        tensors: &[TensorIr],
        lists: Vec<(usize, Vec<Buffer>)>,
    ) -> Result<Vec<Vec<Buffer>>> {
        let (devices, mut lists): (Vec<_>, Vec<_>) = lists.into_iter().unzip();
        for (index, tensor) in tensors.iter().enumerate() {
            let mut sum = vec![0.0; tensor.shape.num_elements()];
            for list in &lists {
                sum.iter_mut()
                    .zip(list[index].data.try_to_vec_as::<f32>()?)
                    .for_each(|(sum, part)| *sum += part);
            }
            let sum = Arc::new(TensorData::new(sum, tensor.shape.clone()).convert_dtype(tensor.dtype));
            for (list, &device) in lists.iter_mut().zip(&devices) {
                list[index] = self.store(sum.clone(), device)?;
                list[index].allocation.move_on_chip()?;
            }
        }
        Ok(lists)
    }

    fn upload(&mut self, data: &TensorData, device: usize) -> Result<Buffer> {
        self.store(data.clone(), device)
    }

    fn download(&mut self, buffer: &Buffer, _: &TensorIr) -> Result<TensorData> {
        Ok((*buffer.data).clone())
    }

    fn copy(&mut self, buffer: &Buffer, device: usize) -> Result<Buffer> {
        self.store(buffer.data.clone(), device)
    }
}
