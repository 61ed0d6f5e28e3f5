//! Compiles a run's programs for a GPU that this machine need not have, and runs nothing.

use anyhow::{Result, bail, ensure};
use burn::tensor::{DType, TensorData};
use fulmen_core::Error;
use fulmen_lazy::ir::{OperationIr, TensorIr};
use fulmen_lazy::{Arguments, Executor, Graph, OutOfMemory};

use crate::hlo::Target;
use crate::nvidia::Gpus;
use crate::pjrt::{self, Plugin, Setting, Topology};
use crate::{lower, modules};

pub(crate) const CHECK_VARIABLE: &str = "FULMEN_XLA_CHECK";

/// As many as an H100's host has.
const DEVICES: usize = 8;
const MEMORY: u64 = 84_942_979_072;
const GENERATION: u32 = 9;

/// The SXM card's figures, as XLA's `GpuTargetConfigProto`.
fn h100() -> String {
    format!(
        r#"platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {GENERATION} feature_extension: ACCELERATED_FEATURES }}
            device_memory_size: {MEMORY} memory_bandwidth: 3352320000000 l2_cache_size: 52428800
            core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.12.0"
        }}"#
    )
}

/// Whether the environment asks for a check in place of a run.
pub(crate) fn is_requested() -> Result<bool, Error> {
    match std::env::var_os(CHECK_VARIABLE).unwrap_or_default() {
        card if card.is_empty() => Ok(false),
        card if card.eq_ignore_ascii_case("h100") => Ok(true),
        card => Err(Error::Config(format!("{CHECK_VARIABLE}={} is unknown; give `h100`", card.display()))),
    }
}

pub(crate) struct Check {
    topology: Topology,
    target: Target,
    /// The bytes that XLA's allocator would have.
    limit: u64,
    all_reduces: Vec<String>,
}

impl Check {
    pub(crate) fn new(plugin: Plugin, gpus: Gpus) -> Result<Self> {
        ensure!(
            plugin.cuda_version()?.is_some(),
            Error::Config(format!(
                "{CHECK_VARIABLE} needs XLA's CUDA plugin; run `pip install \"jax[cuda13]\"`, and unset {}",
                crate::PLUGIN_VARIABLE
            ))
        );
        let settings = vec![
            ("topology", Setting::Text(format!("1x1x{DEVICES}"))),
            ("target_config", Setting::Text(h100())),
        ];
        let (topology, target) = (Topology::new(plugin, "", &settings)?, gpus.target(GENERATION)?);
        tracing::warn!(
            "{CHECK_VARIABLE} is set, so steps are compiled for an H100 and not run; every result is NaN"
        );
        Ok(Self {
            topology,
            target,
            limit: (MEMORY as f64 * f64::from(gpus.memory_fraction)) as u64,
            all_reduces: Vec::new(),
        })
    }

    fn check(&self, module: &str, what: &str) -> Result<()> {
        let needs = modules::compile(module, |module| self.topology.compile(module))?;
        let [total, inputs, outputs, temporaries, limit] =
            [needs.total(), needs.inputs, needs.outputs, needs.temporaries, self.limit]
                .map(|bytes| bytes.div_ceil(1 << 20));
        let [forward, backward] = lower::cudnn_calls(module);
        tracing::info!(
            "{what} takes {total} MiB of an H100: {inputs} of inputs, {outputs} of outputs and {temporaries} of \
             temporaries; cuDNN's attention has {forward} forward and {backward} backward calls"
        );
        if needs.total() > self.limit {
            bail!(OutOfMemory(format!("{what} takes {total} MiB, and may have {limit} of an H100")));
        }
        Ok(())
    }
}

impl Executor for Check {
    /// Only what was uploaded has values.
    type Buffer = Option<TensorData>;
    /// The number of its outputs.
    type Program = usize;

    fn devices(&self) -> usize {
        DEVICES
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

    fn compile(&mut self, graph: &Graph) -> Result<usize> {
        self.check(
            &lower::lower(graph, self.target)?,
            &format!("a graph of {} operations", graph.nodes.len()),
        )?;
        Ok(graph.outputs.len())
    }

    fn run(
        &mut self,
        &outputs: &usize,
        _: usize,
        _: Vec<Self::Buffer>,
        _: &Arguments,
    ) -> Result<Vec<Self::Buffer>> {
        Ok(vec![None; outputs])
    }

    fn all_reduce(
        &mut self,
        tensors: &[TensorIr],
        lists: Vec<(usize, Vec<Self::Buffer>)>,
    ) -> Result<Vec<Vec<Self::Buffer>>> {
        let module = lower::all_reduce(tensors, lists.len());
        if !self.all_reduces.contains(&module) {
            self.check(&module, &format!("a sum over {} devices", lists.len()))?;
            self.all_reduces.push(module);
        }
        Ok(vec![vec![None; tensors.len()]; lists.len()])
    }

    fn upload(&mut self, data: &TensorData, _: usize) -> Result<Self::Buffer> {
        Ok(Some(data.clone()))
    }

    fn download(&mut self, buffer: &Self::Buffer, tensor: &TensorIr) -> Result<TensorData> {
        // All ones are a NaN in every float type.
        let byte = if tensor.dtype.is_float() { u8::MAX } else { 0 };
        let bytes = || vec![byte; tensor.shape.num_elements() * tensor.dtype.size()];
        Ok(buffer
            .clone()
            .unwrap_or_else(|| TensorData::from_bytes_vec(bytes(), tensor.shape.clone(), tensor.dtype)))
    }

    fn copy(&mut self, buffer: &Self::Buffer, _: usize) -> Result<Self::Buffer> {
        Ok(buffer.clone())
    }
}
