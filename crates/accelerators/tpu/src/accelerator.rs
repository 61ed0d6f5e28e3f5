//! The `tpu` accelerator.

use std::path::PathBuf;

use anyhow::Result;
use fulmen_core::{Accelerator, Error, Interconnect, Inventory, Peers, Processor, Seat};
use fulmen_xla::Xla;

use crate::hardware::{PCI_DEVICES, count_cores};

const LIBRARY_VARIABLE: &str = "TPU_LIBRARY_PATH";

/// The TPU cores of this host.
pub struct Tpu {
    cores: usize,
    xla: Xla,
}

impl Tpu {
    /// Fails unless the host has a TPU, and `TPU_LIBRARY_PATH` names a file. This is the only constructor,
    /// because on a host with no TPU, libtpu would query a cloud's metadata server.
    pub fn find() -> Result<Self, Error> {
        match count_cores(PCI_DEVICES.as_ref()) {
            0 => Err(Error::Config(
                "accelerator = `tpu` finds no TPU here; choose `xla` to run the same programs on another \
                 plugin, or `cpu`"
                    .to_owned(),
            )),
            cores => Ok(Self { cores, xla: Xla::new(libtpu()?) }),
        }
    }
}

/// The file that `TPU_LIBRARY_PATH` names. It is not loaded.
pub fn libtpu() -> Result<PathBuf, Error> {
    let fault = match std::env::var_os(LIBRARY_VARIABLE).map(PathBuf::from) {
        Some(path) if path.is_file() => return Ok(path),
        Some(path) => format!("{LIBRARY_VARIABLE}={} is no file", path.display()),
        None => format!("{LIBRARY_VARIABLE} is not set"),
    };
    Err(Error::Config(format!("{fault}; set it to the libtpu.so that `pip install libtpu` brings")))
}

impl Accelerator for Tpu {
    fn name(&self) -> &str {
        "tpu"
    }

    fn inventory(&self) -> Inventory {
        Inventory::Devices(self.cores)
    }

    fn open(&self, seat: Seat) -> Result<Box<dyn Processor>> {
        self.xla.open(seat)
    }

    fn interconnect(&self, peers: Peers) -> Result<Option<Box<dyn Interconnect>>> {
        self.xla.interconnect(peers)
    }
}
