//! The `xla` accelerator.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use fulmen_core::{Accelerator, Error, Interconnect, Inventory, Peers, Processor, Seat};
use fulmen_lazy::Machine;

use crate::executor::XlaExecutor;
use crate::pjrt::{Client, Plugin};

/// The variable that holds the path of the `xla` accelerator's plugin.
pub(crate) const PLUGIN_VARIABLE: &str = "FULMEN_PJRT_PLUGIN";

/// The CPU plugin makes as many devices as it is asked for, and this is as many as a TPU host has.
const CPU_DEVICES: i64 = 8;

/// The devices of a PJRT plugin.
pub struct Xla {
    plugin: PathBuf,
    /// Keyed by the number of devices that a CPU plugin is asked for.
    machines: Mutex<BTreeMap<i64, Machine>>,
}

impl Xla {
    /// The plugin at `path`, which is loaded when a device first opens.
    pub fn new(plugin: impl Into<PathBuf>) -> Self {
        Self { plugin: plugin.into(), machines: Mutex::default() }
    }

    /// The plugin that `FULMEN_PJRT_PLUGIN` names.
    pub fn from_env() -> Result<Self, Error> {
        let refuse = |reason: String| Err(Error::Config(format!("accelerator = `xla` {reason}")));
        let Some(path) = std::env::var_os(PLUGIN_VARIABLE).map(PathBuf::from) else {
            return refuse(format!("needs a PJRT plugin; set {PLUGIN_VARIABLE} to the path of one"));
        };
        let Some(file) = path.canonicalize().ok().filter(|file| file.is_file()) else {
            return refuse(format!(
                "finds no file at {PLUGIN_VARIABLE}={}; give a plugin's path",
                path.display()
            ));
        };
        // On a host with no TPU, libtpu queries a cloud's metadata server.
        if file.file_name().is_some_and(|name| name.to_string_lossy().contains("libtpu")) {
            return refuse(format!(
                "does not load {}; choose `tpu`, which checks for a TPU first",
                path.display()
            ));
        }
        Ok(Self::new(path))
    }

    fn machine(&self, cpu_devices: i64) -> Result<Machine> {
        let mut machines = self.machines.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(machine) = machines.get(&cpu_devices) {
            return Ok(machine.clone());
        }
        let machine = Machine::start(XlaExecutor::new(client(&self.plugin, cpu_devices)?)?)?;
        Ok(machines.entry(cpu_devices).or_insert(machine).clone())
    }
}

/// A client may claim the hardware, so a process keeps those that it makes, and only the CPU has several.
fn client(path: &Path, cpu_devices: i64) -> Result<&'static Client> {
    static CLIENTS: Mutex<Vec<(PathBuf, Option<i64>, &Client)>> = Mutex::new(Vec::new());
    let mut clients = CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
    let serves = |size: &Option<i64>| size.is_none_or(|size| size == cpu_devices);
    if let Some((.., client)) = clients.iter().find(|(known, size, _)| known == path && serves(size)) {
        return Ok(client);
    }
    let plugin = Plugin::load(path)?;
    let start = |options: &[_]| {
        Client::new(plugin, options).with_context(|| format!("{} does not start", path.display()))
    };
    let mut client = start(&[])?;
    let size = client.is_cpu()?.then_some(cpu_devices);
    if size.is_some() {
        client = start(&[("cpu_device_count", cpu_devices)])?;
    }
    Ok(clients.push_mut((path.to_owned(), size, Box::leak(Box::new(client)))).2)
}

impl Accelerator for Xla {
    fn name(&self) -> &str {
        "xla"
    }

    /// Only a running plugin knows its devices, so `auto` means one, and too high a count fails in `open`.
    fn inventory(&self) -> Inventory {
        Inventory::Cores(std::thread::available_parallelism().map_or(1, NonZero::get))
    }

    fn open(&self, seat: Seat) -> Result<Box<dyn Processor>> {
        // The CPU plugin has a thread for each device, and splits every product among them, however few the cores.
        let cpu_devices = if (seat.index, seat.in_process) == (0, 1) { 1 } else { CPU_DEVICES };
        Ok(Box::new(self.machine(cpu_devices)?.open(seat.index)?))
    }

    fn interconnect(&self, peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
        Ok(self.machine(CPU_DEVICES)?.interconnect(&peers))
    }
}
