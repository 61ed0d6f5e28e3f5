//! `fulmen devices`.

use std::io::Write;

use anyhow::Result;
use fulmen::Inventory;
use fulmen::accelerators::Accelerators;

pub(crate) fn list(out: &mut dyn Write) -> Result<()> {
    let accelerators = Accelerators::compiled_in();
    for name in ["cpu", "cuda", "wgpu", "tpu", "xla", "ipu-sim"] {
        let found = match accelerators.named(name).map(|accelerator| accelerator.inventory()) {
            Ok(Inventory::Cores(cores)) if name == "cpu" => format!("cores: {cores}"),
            Ok(Inventory::Devices(devices)) => format!("devices: {devices}"),
            Ok(_) => "available by name only".to_owned(),
            Err(refusal) => refusal.to_string().replace(&format!("accelerator = `{name}` "), ""),
        };
        writeln!(out, "{name:8} {found}")?;
    }
    Ok(writeln!(out, "{:8} is {}", "auto", accelerators.named("auto")?.name())?)
}
