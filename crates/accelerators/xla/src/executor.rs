//! Runs the lazy device's graphs on a PJRT client.

use std::collections::HashMap;

use anyhow::Result;
use burn::tensor::{DType, TensorData};
use fulmen_lazy::ir::{OperationIr, TensorIr};
use fulmen_lazy::{Arguments, Executor, Graph};

use crate::hlo::Target;
use crate::lower::{self, Extras};
use crate::modules;
use crate::pjrt::{self, Buffer, Client, Event, Executable};

/// The set of parameters with gradients seldom changes, so a run needs only a few all-reduce programs.
const MOST_ALL_REDUCES: usize = 16;

pub(crate) struct XlaExecutor {
    client: &'static Client,
    target: Target,
    devices: usize,
    /// Recording ahead would take cores from the step, and burn's client spins while it waits for one.
    waits_at_once: bool,
    running: Vec<Event>,
    all_reduces: HashMap<AllReduceKey, Executable>,
}

/// All that an all-reduce's program depends on.
#[derive(Hash, PartialEq, Eq)]
struct AllReduceKey {
    devices: Vec<usize>,
    types: Vec<(Vec<usize>, DType)>,
}

impl XlaExecutor {
    pub(crate) fn new(client: &'static Client, target: Target) -> Result<Self> {
        let devices = client.device_count()?;
        let waits_at_once = devices == 1 && client.is_cpu()?;
        Ok(Self { client, target, devices, waits_at_once, running: Vec::new(), all_reduces: HashMap::new() })
    }

    fn build(&self, module: &str, outputs: usize, devices: Option<&[usize]>) -> Result<Executable> {
        modules::compile(module, |module| self.client.compile(module, outputs, devices))
    }
}

impl Executor for XlaExecutor {
    type Buffer = Buffer;
    type Program = (Executable, Extras);

    fn devices(&self) -> usize {
        self.devices
    }

    fn has_dtype(&self, dtype: DType) -> bool {
        pjrt::element_type(dtype).is_some()
    }

    fn can_run(&self, operation: &OperationIr) -> bool {
        lower::has_lowering(operation)
    }

    fn has_fused_operations(&self) -> bool {
        true
    }

    fn stats(&self, device: usize) -> Vec<(String, f64)> {
        self.client.memory_stats(device).unwrap_or_default()
    }

    fn compile(&mut self, graph: &Graph) -> Result<Self::Program> {
        Ok((self.build(&lower::lower(graph, self.target)?, graph.outputs.len(), None)?, Extras::of(graph)))
    }

    fn run(
        &mut self,
        (executable, extras): &Self::Program,
        device: usize,
        mut inputs: Vec<Buffer>,
        arguments: &Arguments,
    ) -> Result<Vec<Buffer>> {
        for data in extras.pack(arguments) {
            inputs.push(self.client.upload(&data, device)?);
        }
        let (mut outputs, ends) = self.client.execute(executable, &[(device, inputs)])?;
        self.running.extend(ends);
        if self.waits_at_once {
            self.wait()?;
        }
        Ok(outputs.remove(0))
    }

    fn all_reduce(
        &mut self,
        tensors: &[TensorIr],
        lists: Vec<(usize, Vec<Buffer>)>,
    ) -> Result<Vec<Vec<Buffer>>> {
        let key = AllReduceKey {
            devices: lists.iter().map(|(device, _)| *device).collect(),
            types: tensors.iter().map(|tensor| (tensor.shape.to_vec(), tensor.dtype)).collect(),
        };
        let executable = match self.all_reduces.remove(&key) {
            Some(executable) => executable,
            None => {
                self.build(&lower::all_reduce(tensors, lists.len()), tensors.len(), Some(&key.devices))?
            }
        };
        let (outputs, ends) = self.client.execute(&executable, &lists)?;
        self.running.extend(ends);
        if self.all_reduces.len() == MOST_ALL_REDUCES {
            self.all_reduces.clear();
        }
        self.all_reduces.insert(key, executable);
        Ok(outputs)
    }

    fn upload(&mut self, data: &TensorData, device: usize) -> Result<Buffer> {
        self.client.upload(data, device)
    }

    fn download(&mut self, buffer: &Buffer, tensor: &TensorIr) -> Result<TensorData> {
        self.client.download(buffer, &tensor.shape, tensor.dtype)
    }

    fn copy(&mut self, buffer: &Buffer, device: usize) -> Result<Buffer> {
        self.client.copy(buffer, device)
    }

    fn wait(&mut self) -> Result<()> {
        self.running.drain(..).try_for_each(Event::wait)
    }
}
