//! PyTorch's recorded trajectories.

use fulmen::TrainerBuilder;
use fulmen::prelude::*;

use crate::replay::replay;

#[test]
fn one_replica_matches_pytorch() -> Result<()> {
    replay(TrainerBuilder::batch_size)
}

#[test]
fn four_replicas_match_pytorch() -> Result<()> {
    replay(|builder, global| builder.devices(4).global_batch_size(global))
}

#[test]
fn a_batch_for_each_core_with_accumulation_matches_pytorch() -> Result<()> {
    replay(|builder, global| builder.devices(2).batch_size(global / 4).accumulate_grad_batches(2))
}

#[test]
fn simulated_ipus_match_pytorch() -> Result<()> {
    replay(|builder, global| builder.accelerator("ipu-sim").devices(2).batch_size(global))
}
