//! A lazy device that takes no time.

use burn::tensor::DType;
use fulmen::prelude::*;
use fulmen::{Accelerator, Inventory, Processor, Seat};
use fulmen_lazy::ir::{OperationIr, TensorIr};
use fulmen_lazy::{Arguments, Executor, Graph, Machine};

pub(crate) struct Idle;

impl Accelerator for Idle {
    fn name(&self) -> &str {
        "idle"
    }

    fn inventory(&self) -> Inventory {
        Inventory::Devices(1)
    }

    fn open(&self, seat: Seat) -> Result<Box<dyn Processor>> {
        Ok(Box::new(Machine::start(Self)?.open(seat.index)?))
    }
}

impl Executor for Idle {
    type Buffer = ();
    /// The number of its outputs.
    type Program = usize;

    fn devices(&self) -> usize {
        1
    }

    fn has_dtype(&self, _: DType) -> bool {
        true
    }

    fn can_run(&self, _: &OperationIr) -> bool {
        true
    }

    fn has_fused_operations(&self) -> bool {
        true
    }

    fn compile(&mut self, graph: &Graph) -> Result<usize> {
        Ok(graph.outputs.len())
    }

    fn run(&mut self, &outputs: &usize, _: usize, _: Vec<()>, _: &Arguments) -> Result<Vec<()>> {
        Ok(vec![(); outputs])
    }

    fn all_reduce(&mut self, _: &[TensorIr], lists: Vec<(usize, Vec<()>)>) -> Result<Vec<Vec<()>>> {
        Ok(lists.into_iter().map(|(_, list)| list).collect())
    }

    fn upload(&mut self, _: &TensorData, _: usize) -> Result<()> {
        Ok(())
    }

    fn download(&mut self, (): &(), tensor: &TensorIr) -> Result<TensorData> {
        let zeros = vec![0; tensor.shape.num_elements() * tensor.dtype.size()];
        Ok(TensorData::from_bytes_vec(zeros, tensor.shape.clone(), tensor.dtype))
    }

    fn copy(&mut self, (): &(), _: usize) -> Result<()> {
        Ok(())
    }
}
