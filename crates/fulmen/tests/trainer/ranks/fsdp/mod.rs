//! Each rank keeps its part of every weight, and the result is that of `ddp`.

mod arithmetic;
mod checkpoints;
mod hooks;
mod refusals;

use fulmen::TrainerBuilder;

/// Each layer is a block of its own. The last batch of `data` leaves two ranks without items.
fn fsdp(builder: TrainerBuilder) -> TrainerBuilder {
    builder.strategy("fsdp").devices(3).global_batch_size(7).bucket_cap_mb(1e-6)
}

fn data() -> fulmen::prelude::Data<crate::support::Batch> {
    (crate::support::numbers(22).shuffle(), crate::support::numbers(8)).into()
}
