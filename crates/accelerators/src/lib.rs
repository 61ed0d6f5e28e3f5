//! Fulmen's accelerators by name. The CPU is always compiled in, and each other has a cargo feature.
//!
//! ```
//! let accelerators = fulmen_accelerators::Accelerators::compiled_in();
//! assert_eq!(accelerators.named("cpu")?.name(), "cpu");
//! # Ok::<(), fulmen_core::Error>(())
//! ```

mod recorded;

use std::sync::Arc;

use fulmen_core::internal::suggest;
use fulmen_core::{Accelerator, Error, Inventory};
pub use fulmen_cpu::Cpu;
#[cfg(feature = "cuda")]
pub use fulmen_cuda::{Cuda, MemoryProfile};
#[cfg(feature = "ipu")]
pub use fulmen_ipu::{IpuConfig, IpuSim, Overflow};
#[cfg(feature = "tpu")]
pub use fulmen_tpu::{PerCore, Tpu};
#[cfg(feature = "wgpu")]
pub use fulmen_wgpu::Wgpu;
#[cfg(feature = "tpu")]
pub use fulmen_xla::Xla;
#[doc(hidden)]
pub use recorded::own_strategy;

/// The CPU, and the accelerators that drive GPUs in order of preference.
///
/// One whose inventory is [cores](Inventory::Cores) only emulates a GPU. It is slower than the CPU's own
/// backend, so it must be asked for by name.
#[derive(Clone)]
pub struct Accelerators {
    for_gpus: Vec<Arc<dyn Accelerator>>,
}

impl Accelerators {
    /// Those that this build's features provide.
    pub fn compiled_in() -> Self {
        Self::new([
            #[cfg(feature = "cuda")]
            (Arc::new(Cuda::default()) as _),
            #[cfg(feature = "wgpu")]
            (Arc::new(Wgpu) as _),
        ])
    }

    /// The CPU and `for_gpus`, whatever the features.
    pub fn new(for_gpus: impl IntoIterator<Item = Arc<dyn Accelerator>>) -> Self {
        Self { for_gpus: for_gpus.into_iter().collect() }
    }

    /// The accelerator called `name`. `gpu` is the first that has a GPU, and `auto` is that or else the
    /// CPU. No other name falls back to the CPU.
    pub fn named(&self, name: &str) -> Result<Arc<dyn Accelerator>, Error> {
        let found = match name {
            "auto" => Ok(self.gpu().cloned().unwrap_or_else(|| Arc::new(Cpu))),
            "cpu" => Ok(Arc::new(Cpu) as _),
            "gpu" => self.gpu().cloned().ok_or_else(|| self.why_no_gpu()),
            _ if recorded::NAMES.contains(&name) => return recorded::named(name),
            _ => match self.for_gpus.iter().find(|known| known.name() == name) {
                Some(known) if has_nothing(known.as_ref()) => {
                    Err("finds no device here; install the GPU's driver, or choose `cpu`".to_owned())
                }
                Some(known) => Ok(known.clone()),
                None => Err(self.why_unknown(name)),
            },
        };
        found.map_err(|reason| Error::Config(format!("accelerator = `{name}` {reason}")))
    }

    /// Says through `tracing` what is available and what is used, and warns if that leaves a GPU idle.
    #[doc(hidden)]
    pub fn announce(&self, used: &dyn Accelerator, devices: usize) {
        let others = self.for_gpus.iter().map(Arc::as_ref).filter(|other| !has_nothing(*other));
        let available: Vec<_> = [&Cpu as &dyn Accelerator].into_iter().chain(others).map(describe).collect();
        tracing::info!(
            "available: {}; using {} of {}{}",
            available.join(", "),
            count(devices, "device"),
            used.name(),
            if self.is_emulated(used) { ", in software on the CPU" } else { "" }
        );
        if let Some(idle) = self.gpu().filter(|_| used.name() == Cpu.name()) {
            tracing::warn!("GPU available but not used; set accelerator = `{}` to train on it", idle.name());
        }
        if cfg!(any(feature = "cuda", feature = "wgpu")) && recorded::NAMES.contains(&used.name()) {
            tracing::warn!(
                "this build puts burn's fusion in front of `{}`, which compiles more graphs and makes the gradient \
                 of burn's GELU approximate; build without the `cuda` and `wgpu` features",
                used.name()
            );
        }
    }

    fn gpu(&self) -> Option<&Arc<dyn Accelerator>> {
        self.for_gpus.iter().find(|known| matches!(known.inventory(), Inventory::Devices(1..)))
    }

    fn is_emulated(&self, accelerator: &dyn Accelerator) -> bool {
        self.for_gpus.iter().any(|known| known.name() == accelerator.name())
            && matches!(accelerator.inventory(), Inventory::Cores(_))
    }

    fn why_no_gpu(&self) -> String {
        if self.for_gpus.is_empty() {
            return "is not compiled in; build with the `cuda` or the `wgpu` feature of `fulmen`".to_owned();
        }
        let emulated = self.for_gpus.iter().find(|known| self.is_emulated(known.as_ref()));
        let software = emulated.map(|known| format!(", or `{}` for its software adapter", known.name()));
        format!(
            "finds no GPU here; install the GPU's driver, or choose `cpu`{}",
            software.unwrap_or_default()
        )
    }

    fn why_unknown(&self, name: &str) -> String {
        let known = ["auto", "cpu", "gpu"].into_iter().chain(self.for_gpus.iter().map(|known| known.name()));
        match name {
            "cuda" | "wgpu" => format!("is not compiled in; build with the `{name}` feature of `fulmen`"),
            _ => format!("is unknown; {}", suggest(name, known.chain(recorded::NAMES))),
        }
    }
}

fn has_nothing(accelerator: &dyn Accelerator) -> bool {
    accelerator.inventory() == Inventory::Devices(0)
}

fn describe(accelerator: &dyn Accelerator) -> String {
    let name = accelerator.name();
    match accelerator.inventory() {
        Inventory::Devices(gpus) => format!("{name} ({})", count(gpus, "GPU")),
        Inventory::Cores(cores) if name == Cpu.name() => format!("{name} ({})", count(cores, "core")),
        _ => format!("{name} (software adapter)"),
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
