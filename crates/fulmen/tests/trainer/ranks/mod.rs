//! Jobs of several real processes. A test that starts one is run again, whole, by each of its ranks.

mod arithmetic;
mod lifecycle;
mod sharded;
mod topology_changes;

use fulmen::TrainerBuilder;

use crate::support::quiet;

fn two_ranks() -> TrainerBuilder {
    quiet().strategy("ddp").devices(2)
}
