//! The accelerators that record a step before they run it. `auto` never picks one, and each brings a strategy.

use std::sync::Arc;

use fulmen_core::{Accelerator, Error, Strategy};

pub(crate) const NAMES: [&str; 4] = ["tpu", "xla", "ipu", "ipu-sim"];

/// `name` is one of [`NAMES`].
pub(crate) fn named(name: &str) -> Result<Arc<dyn Accelerator>, Error> {
    let reason = match name {
        #[cfg(feature = "tpu")]
        "tpu" => return Ok(Arc::new(fulmen_tpu::Tpu::find()?)),
        #[cfg(feature = "tpu")]
        "xla" => return Ok(Arc::new(fulmen_xla::Xla::from_env()?)),
        #[cfg(feature = "ipu")]
        "ipu-sim" => return Ok(Arc::new(fulmen_ipu::IpuSim::new(fulmen_ipu::IpuConfig::default())?)),
        "ipu" => {
            "needs Graphcore hardware, which is not supported yet; `ipu-sim` simulates its arithmetic, with \
             the `ipu` feature of `fulmen`"
        }
        _ if name == "ipu-sim" => "is not compiled in; build with the `ipu` feature of `fulmen`",
        _ => "is not compiled in; build with the `tpu` feature of `fulmen`",
    };
    Err(Error::Config(format!("accelerator = `{name}` {reason}")))
}

/// The strategy that `name` stands for on `accelerator` with this many `devices`, if the accelerator brings its own.
pub fn own_strategy(
    name: &str,
    accelerator: &dyn Accelerator,
    devices: usize,
) -> Result<Option<Arc<dyn Strategy>>, Error> {
    let reason = match (accelerator.name(), name, devices) {
        #[cfg(feature = "ipu")]
        ("ipu" | "ipu-sim", "auto" | "ipu", _) => return Ok(Some(Arc::new(fulmen_ipu::IpuStrategy))),
        #[cfg(feature = "tpu")]
        ("tpu" | "xla", "ddp", _) | ("tpu" | "xla", "auto", 2..) => {
            return Ok(Some(Arc::new(fulmen_tpu::PerCore)));
        }
        ("tpu", "ddp_spawn" | "sharded", 2..) => {
            "needs a process for each core, and one process owns a TPU; choose `ddp`"
        }
        ("tpu" | "xla" | "ipu" | "ipu-sim", "fsdp", 2..) => {
            "gathers weights within a step, which this device runs as one program; leave the strategy `auto`"
        }
        (_, "ipu", _) => "needs accelerator = `ipu-sim`; choose that, or `dp`",
        _ => return Ok(None),
    };
    Err(Error::Config(format!("strategy = `{name}` {reason}")))
}
