//! Keeps a tape for each device, and runs the tapes when a result is needed.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, ensure};
use burn::tensor::distributed::ReduceOperation;
use burn::tensor::{DType, TensorData};
use burn_ir::{AllReduceOpIr, DistributedOperationIr, OperationIr, TensorId, TensorIr, TensorStatus};
use fulmen_fused::Op;

use crate::graph::Call;
use crate::pass::Item;
use crate::programs::Programs;
use crate::store::{Store, Value};
use crate::tape::{Entry, Recorded, Tape};
use crate::{Executor, FusedCall, name_of, run_on_flex};

/// A program that never reaches a barrier must not record without end.
const LONGEST_TAPE: usize = 100_000;

/// A [`Recorder`] with its executor's type erased.
pub(crate) trait DynRecorder: Send {
    fn has_dtype(&self, dtype: DType) -> bool;
    fn tape(&mut self, device: usize) -> &mut Tape;
    fn create(&mut self, device: usize, id: TensorId, data: TensorData);
    fn record(&mut self, device: usize, operation: OperationIr);
    fn flush_if_long(&mut self, device: usize);
    fn receive(&mut self, device: usize, source: TensorIr, copy: TensorId);
    fn read(&mut self, tensor: &TensorIr) -> Result<TensorData>;
    /// Nothing has a handle to the tensor any more.
    fn release(&mut self, id: TensorId);
    /// Waits for the previous step and starts this one, so that the host records the next meanwhile.
    fn end_step(&mut self) -> Result<()>;
    /// Runs everything, and waits for it.
    fn sync(&mut self) -> Result<()>;
    fn forget_programs(&mut self);
    /// Whether burn has no handle to any of its tensors.
    fn is_unused(&self) -> bool;
    fn stats(&self, device: usize) -> Vec<(String, f64)>;
}

pub(crate) struct Recorder<E: Executor> {
    executor: E,
    tapes: Vec<Tape>,
    store: Store<E>,
    programs: Programs<E>,
    /// How often each kind of operation has run on the CPU.
    fallbacks: BTreeMap<String, u64>,
    /// From one device to another.
    bytes_copied: u64,
    /// The first error since the last barrier.
    failure: Option<anyhow::Error>,
}

impl<E: Executor> DynRecorder for Recorder<E> {
    fn has_dtype(&self, dtype: DType) -> bool {
        self.executor.has_dtype(dtype)
    }

    fn tape(&mut self, device: usize) -> &mut Tape {
        &mut self.tapes[device]
    }

    fn create(&mut self, device: usize, id: TensorId, data: TensorData) {
        if self.tapes[device].is_tracing() {
            return self.set_aside(device, Item::Upload(id, data));
        }
        self.store.create(id, Value::Host(data));
    }

    fn record(&mut self, device: usize, operation: OperationIr) {
        match &operation {
            OperationIr::Drop(tensor) => return self.store.drop_handle(tensor.id),
            OperationIr::Init(_) | OperationIr::Distributed(DistributedOperationIr::SyncCollective) => return,
            _ => {}
        }
        operation.inputs().for_each(|input| self.store.add_reader(input));
        if self.tapes[device].is_tracing() {
            // It reads nothing now, though it may have taken an input's last handle.
            operation.inputs().for_each(|input| self.store.remove_reader(input.id));
            return self.set_aside(device, Item::Operation(operation));
        }
        operation.outputs().for_each(|output| self.store.create(output.id, Value::Pending));
        if let OperationIr::Distributed(DistributedOperationIr::AllReduce(sum)) = operation {
            return self.tapes[device].entries.push_back(Entry::AllReduce(sum));
        }
        // A run's first step creates the optimizer's state and the 16-bit weights. With those in graphs of their own,
        // its main graph is that of the later steps, and is compiled once.
        let sets_up = match FusedCall::of(&operation).map(|call| call.op()) {
            Some(Op::Zeros) => {
                return self.run(device, vec![Recorded { operation, key: None, is_update: true }]);
            }
            Some(Op::Cast) => operation.outputs().any(|output| output.dtype != DType::F32),
            _ => false,
        };
        let draws = self.executor.draws(&operation);
        self.tapes[device].record(operation, draws);
        if sets_up {
            self.flush();
        }
    }

    fn flush_if_long(&mut self, device: usize) {
        if self.tapes[device].entries.len() >= LONGEST_TAPE {
            self.flush();
        }
    }

    fn receive(&mut self, device: usize, source: TensorIr, copy: TensorId) {
        self.bytes_copied += (source.shape.num_elements() * source.dtype.size()) as u64;
        self.store.add_reader(&source);
        self.store.create(copy, Value::Pending);
        self.tapes[device].entries.push_back(Entry::Receive { source, copy });
    }

    fn read(&mut self, tensor: &TensorIr) -> Result<TensorData> {
        if self.store.is_pending(tensor.id) {
            self.flush();
        }
        let data = self.store.on_host(tensor, &mut self.executor);
        if tensor.status == TensorStatus::ReadWrite {
            self.store.drop_handle(tensor.id);
        }
        data
    }

    fn release(&mut self, id: TensorId) {
        self.store.drop_handle(id);
    }

    fn end_step(&mut self) -> Result<()> {
        let previous = self.executor.wait();
        self.flush();
        self.programs.recompiles.end_step();
        self.failure.take().map_or(previous, Err)
    }

    fn sync(&mut self) -> Result<()> {
        self.flush();
        let finished = self.executor.wait();
        self.failure.take().map_or(finished, Err)
    }

    fn forget_programs(&mut self) {
        self.programs.clear();
    }

    fn is_unused(&self) -> bool {
        !self.store.has_handles()
    }

    fn stats(&self, device: usize) -> Vec<(String, f64)> {
        let counts = [
            ("graphs_run", self.programs.runs),
            ("graphs_compiled", self.programs.compiles),
            ("graphs_cached", self.programs.len() as u64),
            ("fallbacks", self.fallbacks.values().sum()),
            ("bytes_copied", self.bytes_copied),
        ];
        [counts.map(|(name, count)| (name.to_owned(), count as f64)).into(), self.executor.stats(device)]
            .concat()
    }
}

impl<E: Executor> Recorder<E> {
    pub(crate) fn new(executor: E) -> Self {
        Self {
            tapes: (0..executor.devices()).map(|_| Tape::default()).collect(),
            executor,
            store: Store::new(),
            programs: Programs::new(),
            fallbacks: BTreeMap::new(),
            bytes_copied: 0,
            failure: None,
        }
    }

    fn set_aside(&mut self, device: usize, item: Item) {
        const NO_VALUE: &str =
            "a function in `jit` cannot read a tensor or keep one; return it, and use it outside";
        item.outputs().into_iter().for_each(|id| self.store.create(id, Value::Failed(NO_VALUE.into())));
        self.tapes[device].trace(item);
    }

    /// Runs the devices' tapes in turn, each as far as it can go without the others. So the graphs depend only on
    /// the tapes, and not on how the devices' threads were interleaved.
    fn flush(&mut self) {
        let left = |tapes: &[Tape]| tapes.iter().map(|tape| tape.entries.len()).sum::<usize>();
        let mut before = usize::MAX;
        while left(&self.tapes) < before {
            before = left(&self.tapes);
            (0..self.tapes.len()).for_each(|device| self.advance(device));
            (0..self.tapes.len()).for_each(|device| self.all_reduce(device));
        }
        self.store.sweep();
    }

    /// Runs a tape up to the first entry that needs another device.
    fn advance(&mut self, device: usize) {
        let mut graph = Vec::new();
        while let Some(entry) = self.tapes[device].entries.pop_front() {
            match entry {
                Entry::Compute(recorded) if self.executor.can_run(&recorded.operation) => {
                    graph.push(recorded)
                }
                Entry::Compute(Recorded { operation, .. }) => {
                    self.run(device, std::mem::take(&mut graph));
                    self.fall_back(&operation);
                }
                Entry::Receive { source, copy } if !self.store.is_pending(source.id) => {
                    self.store.remove_reader(source.id);
                    self.produce(&[copy], |own| {
                        Ok(vec![own.store.copy(source.id, device, &mut own.executor)?])
                    });
                }
                waiting => {
                    self.tapes[device].entries.push_front(waiting);
                    break;
                }
            }
        }
        self.run(device, graph);
    }

    fn run(&mut self, device: usize, recorded: Vec<Recorded>) {
        let reads = recorded.iter().flat_map(|recorded| recorded.operation.inputs());
        reads.for_each(|input| self.store.remove_reader(input.id));
        let Call { graph, arguments, inputs, outputs } = Call::new(recorded, |id| self.store.is_wanted(id));
        if outputs.is_empty() {
            return;
        }
        self.produce(&outputs, |Self { executor, store, programs, .. }| {
            let inputs =
                inputs.iter().map(|&id| store.on_device(id, device, executor)).collect::<Result<_>>()?;
            let run = |executor: &mut E, program: &_| executor.run(program, device, inputs, &arguments);
            Ok(programs.run(graph, executor, run)?.into_iter().map(Value::Device).collect())
        });
    }

    fn fall_back(&mut self, operation: &OperationIr) {
        let name = name_of(operation);
        let count = self.fallbacks.entry(name.clone()).or_default();
        *count += 1;
        if *count == 1 {
            tracing::warn!("`{name}` falls back to the CPU, which cuts the step's graph in two and is slow");
        }
        operation.inputs().for_each(|input| self.store.remove_reader(input.id));
        let outputs: Vec<_> = operation.outputs().map(|output| output.id).collect();
        self.produce(&outputs, |Self { executor, store, .. }| {
            let inputs =
                operation.inputs().map(|input| store.on_host(input, executor)).collect::<Result<_>>()?;
            Ok(run_on_flex(operation, inputs)?.into_iter().map(Value::Host).collect())
        });
    }

    /// Runs, as one collective, the all-reduces that are next on the tapes of `device` and of all its peers.
    fn all_reduce(&mut self, device: usize) {
        let Some(first) = self.tapes[device].leading_sums().next() else { return };
        let is_alike = |sum: &&AllReduceOpIr| sum.device_ids == first.device_ids;
        let devices: Vec<_> = first.device_ids.iter().map(|id| usize::from(id.index_id)).collect();
        let ready =
            devices.iter().map(|&device| self.tapes[device].leading_sums().take_while(is_alike).count());
        let Some(count @ 1..) = ready.min() else { return };

        let mut take = |&device: &usize| {
            let sums: Vec<_> = self.tapes[device].leading_sums().take(count).cloned().collect();
            self.tapes[device].entries.drain(..count);
            sums
        };
        let lists: Vec<_> = devices.iter().map(&mut take).collect();
        let outputs: Vec<_> = lists.iter().flatten().map(|sum| sum.out.id).collect();
        self.produce(&outputs, |Self { executor, store, .. }| {
            lists.iter().flatten().for_each(|sum| store.remove_reader(sum.tensor.id));
            ensure!(lists[0].iter().all(|sum| sum.op == ReduceOperation::Sum), "an all-reduce can only sum");
            let buffers = |(&device, sums): (&usize, &Vec<AllReduceOpIr>)| {
                let buffers = sums.iter().map(|sum| store.on_device(sum.tensor.id, device, executor));
                Ok((device, buffers.collect::<Result<_>>()?))
            };
            let buffers = devices.iter().zip(&lists).map(buffers).collect::<Result<_>>()?;
            let tensors: Vec<_> = lists[0].iter().map(|sum| sum.tensor.clone()).collect();
            let sums = executor.all_reduce(&tensors, buffers).context("cannot sum over the devices")?;
            Ok(sums.into_iter().flatten().map(Value::Device).collect())
        });
    }

    /// Stores what `work` gives. If it fails, so do the next barrier and any read of `outputs`.
    fn produce(
        &mut self,
        outputs: &[TensorId],
        work: impl FnOnce(&mut Self) -> Result<Vec<Value<E::Buffer>>>,
    ) {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            Err(anyhow!("{}", text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic")))
        });
        match outcome {
            Ok(values) => outputs.iter().zip(values).for_each(|(&id, value)| self.store.set(id, value)),
            Err(error) => {
                outputs.iter().for_each(|&id| self.store.set(id, Value::Failed(format!("{error:#}"))));
                self.failure.get_or_insert(error);
            }
        }
    }
}
