//! The `xla` accelerator.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use fulmen_core::{Accelerator, Error, Interconnect, Inventory, Peers, Processor, Seat};
use fulmen_cuda::internal::{Driver, Version};
use fulmen_lazy::Machine;

use crate::check::{self, Check};
use crate::executor::XlaExecutor;
use crate::hlo::Target;
use crate::nvidia::{self, FirstClient, Gpus};
use crate::pjrt::{Client, Plugin, Setting, Settings};
use crate::plugins::plugin_path;

/// The CPU plugin makes as many devices as it is asked for, and this is as many as a TPU host has.
const CPU_DEVICES: i64 = 8;

/// The devices of a PJRT plugin.
pub struct Xla {
    plugin: PathBuf,
    gpus: Gpus,
    machines: Mutex<Vec<(Scope, Started)>>,
}

/// The index of the one device that a process opens, unless it opens several.
type Scope = Option<usize>;

#[derive(Clone)]
struct Started {
    machine: Machine,
    /// The index that the machine's first device has on the host.
    first: usize,
}

impl Xla {
    /// The plugin at `path`, which is loaded when a device first opens.
    pub fn new(plugin: impl Into<PathBuf>) -> Self {
        Self { plugin: plugin.into(), gpus: Gpus::default(), machines: Mutex::default() }
    }

    /// The plugin that `FULMEN_PJRT_PLUGIN` names, or else the CUDA plugin among the packages of `python3`.
    pub fn from_env() -> Result<Self, Error> {
        check::is_requested()?;
        plugin_path().map(Self::new)
    }

    /// The share of each NVIDIA GPU's memory that XLA may take. The default is 0.9.
    #[must_use]
    pub fn memory_fraction(mut self, fraction: f32) -> Self {
        self.gpus.memory_fraction = fraction;
        self
    }

    /// Takes that share in one piece, which leaves the most room for a large model. By default XLA takes memory as it
    /// needs it.
    #[must_use]
    pub fn preallocate(mut self, preallocates: bool) -> Self {
        self.gpus.preallocates = preallocates;
        self
    }

    /// Lets f32 matrix products and convolutions run on an NVIDIA GPU's tensor cores, which keep 10 bits of each
    /// factor's mantissa.
    #[must_use]
    pub fn allow_tf32(mut self, is_allowed: bool) -> Self {
        self.gpus.allows_tf32 = is_allowed;
        self
    }

    fn started(&self, scope: Scope) -> Result<Started> {
        let mut machines = self.machines.lock().unwrap_or_else(PoisonError::into_inner);
        match machines.iter().find(|(known, _)| *known == scope) {
            Some((_, started)) => Ok(started.clone()),
            None => Ok(machines.push_mut((scope, self.start(scope)?)).1.clone()),
        }
    }

    fn start(&self, scope: Scope) -> Result<Started> {
        let (path, plugin) = (self.plugin.as_path(), Plugin::load(&self.plugin)?);
        if check::is_requested()? {
            return Ok(Started { machine: Machine::start(Check::new(plugin, self.gpus)?)?, first: 0 });
        }
        let (settings, target, first) = match plugin.cuda_version()? {
            Some(cuda) => {
                let driver = nvidia::prepare(path, Version::from_number(cuda as u32))?;
                let gpus = match scope {
                    Some(index) => std::slice::from_ref(driver.gpu(index)?),
                    None => nvidia::load_nccl(path).map(|()| &driver.gpus[..])?,
                };
                let oldest = gpus.iter().map(|gpu| gpu.generation).min().unwrap_or(0);
                let (settings, first) = FirstClient::of_process().serving(scope, self.gpus)?;
                (settings, self.gpus.target(oldest)?, first)
            }
            // The CPU plugin has a thread for each device, and splits every product among them, however few the cores.
            None if client(path, Settings::new())?.is_cpu()? => {
                let devices = if scope == Some(0) { 1 } else { CPU_DEVICES };
                (vec![("cpu_device_count", Setting::Integer(devices))], Target::Portable, 0)
            }
            None => (Settings::new(), Target::Portable, 0),
        };
        Ok(Started { machine: Machine::start(XlaExecutor::new(client(path, settings)?, target)?)?, first })
    }
}

/// A client may claim the hardware, so a process keeps those that it makes.
fn client(path: &Path, settings: Settings) -> Result<&'static Client> {
    static CLIENTS: Mutex<Vec<(PathBuf, Settings, &Client)>> = Mutex::new(Vec::new());
    let mut clients = CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((.., client)) = clients.iter().find(|(known, its, _)| known == path && *its == settings) {
        return Ok(client);
    }
    let client = Client::new(Plugin::load(path)?, &settings)
        .with_context(|| format!("{} does not start", path.display()))?;
    Ok(clients.push_mut((path.to_owned(), settings, Box::leak(Box::new(client)))).2)
}

impl Accelerator for Xla {
    fn name(&self) -> &str {
        "xla"
    }

    /// The driver lists NVIDIA's GPUs. Of other devices only a running plugin knows, so `auto` means one, and too
    /// high a count fails in `open`.
    fn inventory(&self) -> Inventory {
        let is_for_cuda = self.plugin.file_name().is_some_and(|name| name.to_string_lossy().contains("cuda"));
        match (is_for_cuda && check::is_requested().is_ok_and(|checks| !checks)).then(Driver::here) {
            Some(Ok(driver)) => Inventory::Devices(driver.gpus.len()),
            _ => Inventory::Cores(std::thread::available_parallelism().map_or(1, NonZero::get)),
        }
    }

    fn open(&self, seat: Seat) -> Result<Box<dyn Processor>> {
        let Started { machine, first } = self.started((seat.in_process == 1).then_some(seat.index))?;
        Ok(Box::new(machine.open(seat.index - first)?))
    }

    fn interconnect(&self, peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
        Ok(if peers.seats.len() > 1 { self.started(None)?.machine.interconnect(&peers) } else { None })
    }
}
