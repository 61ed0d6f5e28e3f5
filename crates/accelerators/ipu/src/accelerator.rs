//! The `ipu-sim` accelerator.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use burn::tensor::Device;
use fulmen_core::{Accelerator, Error, Interconnect, Inventory, Peers, Processor, Seat, Work};
use fulmen_lazy::{LazyDevice, Machine};

use crate::IpuConfig;
use crate::config::MOST_IPUS;
use crate::memory::Chip;
use crate::simulator::Simulator;

/// Simulated IPUs. Each f16 operation is computed in f32 on the CPU, and its result is rounded once.
///
/// The rounding is unbiased, as an IPU's is, and does not give the hardware's bits. Nothing is said of speed.
pub struct IpuSim {
    simulator: Simulator,
    machine: Mutex<Option<Machine>>,
}

impl IpuSim {
    /// Fails if a setting is out of range.
    pub fn new(config: IpuConfig) -> Result<Self, Error> {
        config.check()?;
        let chips = (0..MOST_IPUS).map(|_| Arc::new(Chip::new(config.on_chip_bytes)));
        let rounds_at_random = Arc::new(config.stochastic_rounding.into());
        Ok(Self {
            simulator: Simulator { chips: chips.collect(), config, rounds_at_random },
            machine: Mutex::new(None),
        })
    }

    fn machine(&self) -> Result<Machine> {
        let mut machine = self.machine.lock().unwrap_or_else(PoisonError::into_inner);
        match machine.as_ref() {
            Some(machine) => Ok(machine.clone()),
            None => Ok(machine.insert(Machine::start(self.simulator.clone())?).clone()),
        }
    }
}

impl Accelerator for IpuSim {
    fn name(&self) -> &str {
        "ipu-sim"
    }

    fn inventory(&self) -> Inventory {
        self.simulator.config.auto_select.map_or(Inventory::Cores(1), Inventory::Devices)
    }

    fn open(&self, Seat { index, .. }: Seat) -> Result<Box<dyn Processor>> {
        let (device, simulator) = (self.machine()?.open(index)?, self.simulator.clone());
        Ok(Box::new(Ipu {
            device,
            chip: simulator.chips[index].clone(),
            simulator,
            steps: AtomicUsize::new(0),
        }))
    }

    fn interconnect(&self, peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
        Ok(self.machine()?.interconnect(&peers))
    }
}

struct Ipu {
    device: LazyDevice,
    chip: Arc<Chip>,
    simulator: Simulator,
    steps: AtomicUsize,
}

impl Processor for Ipu {
    fn device(&self) -> Device {
        self.device.device()
    }

    fn run_update(&self, work: Work<'_>) {
        self.device.as_update(work);
    }

    fn capacity(&self) -> Option<u64> {
        Some(self.chip.budget)
    }

    fn round_stochastically(&self, is_wanted: bool) -> bool {
        let is_on = is_wanted || self.simulator.config.stochastic_rounding;
        self.simulator.rounds_at_random.store(is_on, Relaxed);
        is_on
    }

    fn end_step(&self) -> Result<()> {
        let steps = self.steps.fetch_add(1, Relaxed) + 1;
        if steps.is_multiple_of(self.simulator.config.device_iterations) {
            self.device.end_step()
        } else {
            Ok(())
        }
    }

    fn is_out_of_memory(&self, error: &Error) -> bool {
        self.device.is_out_of_memory(error)
    }

    fn stats(&self) -> Vec<(String, f64)> {
        self.device.stats().into_iter().chain(self.chip.stats()).collect()
    }
}
