//! What Fulmen's benchmarks share. `docs/performance.md` has the commands and the figures.

use std::path::Path;

use anyhow::Context as _;
use fulmen::TrainerBuilder;
use fulmen::prelude::*;

/// A trainer as the workloads are timed: CSV logging on, and the progress bar and checkpoints off.
pub fn timed_trainer(root: &Path) -> TrainerBuilder {
    Trainer::builder()
        .default_root_dir(root)
        .max_epochs(fulmen::Bound::Unbounded)
        .enable_checkpointing(false)
        .enable_progress_bar(false)
        .enable_model_summary(false)
}

/// The most memory that this process has had.
pub fn peak_resident_mib() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status").context("the benchmark needs Linux")?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok());
    Ok(kib.context("the kernel tells no peak memory")? >> 10)
}
