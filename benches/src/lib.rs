//! What Fulmen's benchmarks share. `docs/performance.md` has the commands and the figures.

use std::path::Path;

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
