//! Each step's loss and the final weights, however the global batch is cut.

use fulmen::TrainerBuilder;
use fulmen::options::Recompute;
use fulmen::prelude::*;

use crate::replay::replay;

/// Cuts by `global_batch_size`, with and without accumulation.
fn replay_on(strategy: &str, nodes: usize, devices: usize) -> Result<()> {
    let on = |builder: TrainerBuilder, global| {
        builder.strategy(strategy).num_nodes(nodes).devices(devices).global_batch_size(global)
    };
    replay(on)?;
    replay(|builder, global| on(builder, global).accumulate_grad_batches(2))
}

#[test]
fn one_device_matches_pytorch() -> Result<()> {
    replay(TrainerBuilder::batch_size)
}

#[test]
fn accumulation_matches_pytorch() -> Result<()> {
    replay(|builder, global| builder.batch_size(global / 2).accumulate_grad_batches(2))?;
    replay(|builder, global| builder.batch_size(1).accumulate_grad_batches(global))?;
    replay(|builder, global| builder.batch_size(3).global_batch_size(global))
}

#[test]
fn ddp_with_a_batch_size_per_process_matches_pytorch() -> Result<()> {
    replay(|builder, global| {
        builder.strategy("ddp").devices(2).batch_size(global / 4).accumulate_grad_batches(2)
    })
}

#[test]
fn a_pipeline_matches_pytorch_with_any_chunks_and_recomputation() -> Result<()> {
    for chunks in [1, 2, 4] {
        for recompute in [Recompute::Always, Recompute::ExceptLast, Recompute::Never] {
            replay(|builder, global| {
                let pipeline = builder.strategy("pipeline").devices(2).batch_size(global);
                pipeline.pipeline_chunks(chunks).pipeline_recompute(recompute)
            })?;
        }
    }
    Ok(())
}

#[test]
fn two_pipelines_on_one_node_match_pytorch() -> Result<()> {
    replay(|builder, global| {
        builder.strategy("pipeline").devices(4).pipeline_devices(2).batch_size(global / 2)
    })
}

macro_rules! topologies {
    ($($test:ident: $strategy:literal, $nodes:literal x $devices:literal;)*) => {$(
        #[test]
        fn $test() -> Result<()> {
            replay_on($strategy, $nodes, $devices)
        }
    )*};
}

topologies! {
    dp_on_two_devices_matches_pytorch: "dp", 1 x 2;
    dp_on_three_devices_matches_pytorch: "dp", 1 x 3;
    ddp_on_two_ranks_matches_pytorch: "ddp", 1 x 2;
    ddp_on_three_ranks_matches_pytorch: "ddp", 1 x 3;
    ddp_on_two_nodes_matches_pytorch: "ddp", 2 x 2;
    ddp_spawn_on_two_ranks_matches_pytorch: "ddp_spawn", 1 x 2;
    ddp_spawn_on_three_ranks_matches_pytorch: "ddp_spawn", 1 x 3;
    ddp2_on_two_nodes_matches_pytorch: "ddp2", 2 x 2;
    ddp2_on_three_nodes_matches_pytorch: "ddp2", 3 x 2;
    sharded_on_two_ranks_matches_pytorch: "sharded", 1 x 2;
    sharded_on_three_ranks_matches_pytorch: "sharded", 1 x 3;
    fsdp_on_two_ranks_matches_pytorch: "fsdp", 1 x 2;
    fsdp_on_three_ranks_matches_pytorch: "fsdp", 1 x 3;
    a_pipeline_on_one_device_matches_pytorch: "pipeline", 1 x 1;
    a_pipeline_on_each_of_three_nodes_matches_pytorch: "pipeline", 3 x 2;
}
