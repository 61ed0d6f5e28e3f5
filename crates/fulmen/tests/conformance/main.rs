//! Replays cases recorded from PyTorch and PyTorch Lightning; see `README.md`.

mod probe;
mod recorded;
mod replay;
mod scores;
mod stepping;
mod trajectory;

use fulmen::TrainerBuilder;
use fulmen::prelude::*;
use recorded::cases;

/// The recorder's settings.
fn quiet(builder: TrainerBuilder) -> TrainerBuilder {
    builder
        .num_sanity_val_steps(0)
        .enable_logging(false)
        .enable_checkpointing(false)
        .enable_progress_bar(false)
        .enable_model_summary(false)
}

fn trainer() -> TrainerBuilder {
    quiet(Trainer::builder())
}
