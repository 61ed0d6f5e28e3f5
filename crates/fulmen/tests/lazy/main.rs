//! Training on `xla` and `ipu-sim`. `cargo xtask ci lazy` runs these tests, with XLA's CPU plugin.
#![cfg(target_os = "linux")]

mod examples;
mod ipu;
mod jit;
mod nvidia;
mod operations;
mod plugins;
mod recording;
mod trajectory;

#[path = "../devices/mod.rs"]
mod devices;
#[path = "../devices/mock_driver.rs"]
mod mock_driver;
#[path = "../examples/process.rs"]
#[allow(dead_code, reason = "the examples' tests use the rest")]
mod process;
#[path = "../conformance/recorded.rs"]
mod recorded;
#[path = "../conformance/replay.rs"]
mod replay;
#[path = "../trainer/support/mod.rs"]
#[allow(dead_code, reason = "the trainer's tests use the rest")]
mod support;

use fulmen::{Context, TrainerBuilder};
use recorded::cases;

fn trainer() -> TrainerBuilder {
    support::quiet().accelerator("xla").devices(1)
}

/// One of the first device's figures.
fn stat(ctx: &Context, name: &str) -> u64 {
    ctx.device_stats()[0].iter().find(|(known, _)| known == name).unwrap().1 as u64
}

mod fused {
    crate::devices::declare!(BF16, MixedBf16);
}
