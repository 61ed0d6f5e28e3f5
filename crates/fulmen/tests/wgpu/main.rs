//! Training on wgpu. `cargo xtask ci wgpu` runs these tests, which expect Mesa's software driver.
#![cfg(target_os = "linux")]

mod classify;
mod device;
mod freezing;
mod launches;
mod pipeline;
mod replicas;
mod trajectory;
mod unfused;

#[path = "../devices/mod.rs"]
mod devices;
#[path = "../devices/out_of_memory.rs"]
mod out_of_memory;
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

use fulmen::TrainerBuilder;
use recorded::cases;

fn trainer() -> TrainerBuilder {
    support::quiet().accelerator("wgpu").devices(1)
}

mod fused {
    crate::devices::declare!(F16, Mixed16);
}
