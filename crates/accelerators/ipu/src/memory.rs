//! Counts the bytes on each simulated chip.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::Result;
use fulmen_lazy::OutOfMemory;

pub(crate) struct Chip {
    pub(crate) budget: u64,
    used: AtomicU64,
    peak: AtomicU64,
}

impl Chip {
    pub(crate) fn new(budget: u64) -> Self {
        Self { budget, used: AtomicU64::new(0), peak: AtomicU64::new(0) }
    }

    pub(crate) fn stats(&self) -> [(String, f64); 2] {
        [("on_chip_bytes", &self.used), ("peak_on_chip_bytes", &self.peak)]
            .map(|(name, bytes)| (name.to_owned(), bytes.load(Relaxed) as f64))
    }
}

/// One tensor's bytes. They are in remote memory until they are first needed on the chip, and then stay there.
pub(crate) struct Allocation {
    chip: Arc<Chip>,
    bytes: u64,
    is_on_chip: AtomicBool,
}

impl Allocation {
    pub(crate) fn remote(chip: &Arc<Chip>, bytes: usize) -> Self {
        Self { chip: chip.clone(), bytes: bytes as u64, is_on_chip: AtomicBool::new(false) }
    }

    pub(crate) fn move_on_chip(&self) -> Result<()> {
        let Self { chip, bytes, is_on_chip } = self;
        if is_on_chip.load(Relaxed) {
            return Ok(());
        }
        let (used, budget) = (chip.used.load(Relaxed), chip.budget);
        if used + bytes > budget {
            let details =
                format!("{bytes} bytes do not fit beside {used} in an IPU's on_chip_bytes = {budget}");
            return Err(OutOfMemory(details).into());
        }
        is_on_chip.store(true, Relaxed);
        chip.peak.fetch_max(chip.used.fetch_add(*bytes, Relaxed) + bytes, Relaxed);
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if *self.is_on_chip.get_mut() {
            self.chip.used.fetch_sub(self.bytes, Relaxed);
        }
    }
}
