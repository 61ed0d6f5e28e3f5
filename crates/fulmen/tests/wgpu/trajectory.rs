//! PyTorch's recorded trajectories. Each process compiles its shaders anew, so jobs replay only one.

use fulmen::TrainerBuilder;
use fulmen::prelude::*;

use crate::replay::{replay, replay_first};

fn replay_on(strategy: &str, nodes: usize, devices: usize) -> Result<()> {
    replay_first(1, |builder, global| {
        builder.strategy(strategy).num_nodes(nodes).devices(devices).global_batch_size(global)
    })
}

#[test]
fn one_device_matches_pytorch() -> Result<()> {
    replay(TrainerBuilder::batch_size)
}

#[test]
fn accumulation_matches_pytorch() -> Result<()> {
    replay_first(1, |builder, global| builder.batch_size(global / 2).accumulate_grad_batches(2))
}

#[test]
fn dp_matches_pytorch() -> Result<()> {
    replay_on("dp", 1, 2)
}

#[test]
fn ddp_matches_pytorch() -> Result<()> {
    replay_on("ddp", 1, 2)
}

#[test]
fn sharded_matches_pytorch() -> Result<()> {
    replay_on("sharded", 1, 2)
}

#[test]
fn fsdp_matches_pytorch() -> Result<()> {
    replay_on("fsdp", 1, 2)
}

#[test]
fn ddp2_matches_pytorch() -> Result<()> {
    replay_on("ddp2", 2, 2)
}
