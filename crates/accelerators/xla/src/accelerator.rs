//! The `xla` accelerator.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use fulmen_core::{Accelerator, Error, Interconnect, Inventory, Peers, Processor, Seat};
use fulmen_lazy::Machine;

use crate::executor::XlaExecutor;
use crate::pjrt::{Client, Plugin};

/// The variable that holds the path of the `xla` accelerator's plugin.
pub const PLUGIN_VARIABLE: &str = "FULMEN_PJRT_PLUGIN";

/// The CPU plugin makes as many devices as it is asked for, and this is as many as a TPU host has.
const CPU_DEVICES: i64 = 8;

/// The devices of a PJRT plugin.
pub struct Xla {
    plugin: PathBuf,
    machine: Mutex<Option<Machine>>,
}

impl Xla {
    /// The plugin at `path`, which is loaded when a device first opens.
    pub fn new(plugin: impl Into<PathBuf>) -> Self {
        Self { plugin: plugin.into(), machine: Mutex::new(None) }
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
        // Away from a TPU, libtpu asks the network where it is.
        if file.file_name().is_some_and(|name| name.to_string_lossy().contains("libtpu")) {
            return refuse(format!(
                "does not load {}; choose `tpu`, which checks for a TPU first",
                path.display()
            ));
        }
        Ok(Self::new(path))
    }

    fn machine(&self) -> Result<Machine> {
        let mut machine = self.machine.lock().unwrap_or_else(PoisonError::into_inner);
        match machine.as_ref() {
            Some(machine) => Ok(machine.clone()),
            None => Ok(machine.insert(Machine::start(XlaExecutor::new(client(&self.plugin)?)?)?).clone()),
        }
    }
}

/// A client may claim the hardware, so a process makes one for each plugin and keeps it.
fn client(path: &Path) -> Result<&'static Client> {
    static CLIENTS: Mutex<Vec<(PathBuf, &Client)>> = Mutex::new(Vec::new());
    let mut clients = CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, client)) = clients.iter().find(|(known, _)| known == path) {
        return Ok(client);
    }
    let plugin = Plugin::load(path)?;
    let start =
        |options| Client::new(plugin, options).with_context(|| format!("{} does not start", path.display()));
    let mut client = start(&[])?;
    if client.platform()? == "cpu" {
        client = start(&[("cpu_device_count", CPU_DEVICES)])?;
    }
    Ok(clients.push_mut((path.to_owned(), Box::leak(Box::new(client)))).1)
}

impl Accelerator for Xla {
    fn name(&self) -> &str {
        "xla"
    }

    /// Only a running plugin knows its devices, so `auto` is one, and too many fail as they open.
    fn inventory(&self) -> Inventory {
        Inventory::Cores(std::thread::available_parallelism().map_or(1, NonZero::get))
    }

    fn open(&self, seat: Seat) -> Result<Box<dyn Processor>> {
        Ok(Box::new(self.machine()?.open(seat.index)?))
    }

    fn interconnect(&self, peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
        Ok(self.machine()?.interconnect(&peers))
    }
}
