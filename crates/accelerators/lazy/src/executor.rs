//! The contract between the recording device and whatever computes.

use std::error::Error;
use std::{fmt, iter};

use anyhow::Result;
use burn::tensor::{DType, TensorData};
use burn_ir::{OperationIr, TensorIr};

use crate::{Arguments, Graph, is_random};

/// Compiles and runs graphs on some devices. Calls never overlap, and may return before their work is done.
pub trait Executor: Send + 'static {
    /// A tensor in one device's memory. Its clones share that memory.
    type Buffer: Clone + Send;
    /// A compiled graph, which any of the devices can run.
    type Program: Send;

    /// How many devices it has.
    fn devices(&self) -> usize;

    /// Whether its devices can hold and compute in `dtype`.
    fn has_dtype(&self, dtype: DType) -> bool;

    /// Whether a graph may hold `operation`. Any other cuts the graph in two, and runs on the CPU.
    fn can_run(&self, operation: &OperationIr) -> bool;

    /// Whether it runs every [`FusedCall`](crate::FusedCall). This contract is no part of the API yet.
    #[doc(hidden)]
    fn has_fused_operations(&self) -> bool {
        false
    }

    /// Named figures about a device's memory. This contract is no part of the API yet.
    #[doc(hidden)]
    fn stats(&self, _device: usize) -> Vec<(String, f64)> {
        Vec::new()
    }

    /// Whether `operation` needs random bits, and so a [key](crate::Node::key).
    fn draws(&self, operation: &OperationIr) -> bool {
        is_random(operation)
    }

    /// Compiles a graph. The program is cached, and serves every equal graph.
    fn compile(&mut self, graph: &Graph) -> Result<Self::Program>;

    /// Runs a program, and returns a buffer for each of its graph's outputs. An input that has no clone
    /// is never read again, so an output may take over its memory.
    fn run(
        &mut self,
        program: &Self::Program,
        device: usize,
        inputs: Vec<Self::Buffer>,
        arguments: &Arguments,
    ) -> Result<Vec<Self::Buffer>>;

    /// Returns the sums of the devices' lists, on each of them. Every list holds buffers like `tensors`.
    fn all_reduce(
        &mut self,
        tensors: &[TensorIr],
        lists: Vec<(usize, Vec<Self::Buffer>)>,
    ) -> Result<Vec<Vec<Self::Buffer>>>;

    /// Copies from the host.
    fn upload(&mut self, data: &TensorData, device: usize) -> Result<Self::Buffer>;

    /// Copies a buffer that holds `tensor` to the host.
    fn download(&mut self, buffer: &Self::Buffer, tensor: &TensorIr) -> Result<TensorData>;

    /// Copies from another device.
    fn copy(&mut self, buffer: &Self::Buffer, device: usize) -> Result<Self::Buffer>;

    /// Waits for all the work that has been started, and returns its first error.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The error that an executor gives, with the details, when a device's memory is too small.
#[derive(Debug)]
pub struct OutOfMemory(pub String);

impl OutOfMemory {
    const WORDS: &str = "not enough device memory";

    /// Matches on the message, because burn turns an error into text as it passes it on.
    pub(crate) fn caused(error: &(dyn Error + 'static)) -> bool {
        iter::successors(Some(error), |&error| error.source())
            .any(|error| error.to_string().contains(Self::WORDS))
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", Self::WORDS, self.0)
    }
}

impl Error for OutOfMemory {}
