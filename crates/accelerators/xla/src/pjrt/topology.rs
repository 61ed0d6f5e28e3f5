//! Compiles for hardware that is only described.

use anyhow::Result;

use super::plugin::{Owned, Plugin};
use super::{Settings, options, sys};
use crate::hlo;

/// Devices that a plugin knows by name, and can compile for without having them.
pub struct Topology(Owned<sys::TopologyDescription_Destroy>);

/// The bytes that a compiled program needs on each of its devices.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(alias = "CompiledMemoryStats")]
pub struct Footprint {
    /// Its inputs: the weights, the optimizer's state and the batch.
    pub inputs: u64,
    /// Those of its outputs that do not take over an input's memory.
    pub outputs: u64,
    /// Its activations and other scratch space.
    pub temporaries: u64,
    /// Its instructions.
    pub code: u64,
}

impl Footprint {
    /// All of them together.
    pub fn total(&self) -> u64 {
        self.inputs + self.outputs + self.temporaries + self.code
    }
}

impl Topology {
    /// The topology that `plugin` calls `name`.
    pub fn named(plugin: Plugin, name: &str) -> Result<Self> {
        Self::new(plugin, name, &Settings::new())
    }

    pub(crate) fn new(plugin: Plugin, name: &str, settings: &Settings) -> Result<Self> {
        let options = options::named_values(settings);
        let call = sys::TopologyDescription_Create {
            topology_name: name.as_ptr(),
            topology_name_size: name.len(),
            create_options: options.as_ptr(),
            num_options: options.len(),
            ..Default::default()
        };
        // SAFETY: the name and the options outlive the call.
        Ok(Self(Owned::new(plugin, unsafe { plugin.call(call) }?.topology)))
    }

    /// Compiles one of the StableHLO modules that `FULMEN_XLA_DUMP` collects.
    pub fn compile(&self, module: &str) -> Result<Footprint> {
        let (plugin, program) = (self.0.plugin, options::program(module));
        let options = match hlo::replicas_of(module) {
            1 => options::portable(),
            replicas => options::replicated(&Vec::from_iter(0..replicas)),
        };
        let call = sys::Compile {
            topology: self.0.handle,
            program: &raw const program,
            compile_options: options.as_ptr(),
            compile_options_size: options.len(),
            ..Default::default()
        };
        // SAFETY: the program and the options outlive the call.
        let compiled =
            Owned::<sys::Executable_Destroy>::new(plugin, unsafe { plugin.call(call) }?.executable);
        let call =
            sys::Executable_GetCompiledMemoryStats { executable: compiled.handle, ..Default::default() };
        // SAFETY: the executable is live.
        let stats = unsafe { plugin.call(call) }?;
        Ok(Footprint {
            inputs: stats.argument_size_in_bytes.try_into()?,
            outputs: (stats.output_size_in_bytes - stats.alias_size_in_bytes).try_into()?,
            temporaries: stats.temp_size_in_bytes.try_into()?,
            code: stats.generated_code_size_in_bytes.try_into()?,
        })
    }
}
