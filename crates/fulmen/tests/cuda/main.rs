//! A build with CUDA. `cargo xtask gpu` runs these tests, and picks the ignored ones by their modules'
//! names, which say what hardware they need.
#![cfg(target_os = "linux")]

#[path = "../devices/mod.rs"]
mod devices;
#[path = "../devices/mock_driver.rs"]
mod mock_driver;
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
mod with_a_gpu;
mod with_nvrtc;
mod with_two_gpus;

use std::collections::BTreeMap;

use fulmen::TrainerBuilder;
use fulmen::accelerators::Cuda;
use fulmen::prelude::*;
use recorded::cases;
use support::process::{part, run_part_under};
use support::{assert_fails, diagnostics, each_step, notes, numbers, quiet, steady};

fn trainer() -> TrainerBuilder {
    quiet().accelerator("cuda").devices(1)
}

/// The first device's stats after one step.
fn stats_of(cuda: Cuda) -> Result<BTreeMap<String, f64>> {
    let watch = each_step(|ctx, _| Ok(ctx.device_stats().remove(0)));
    let mut trainer = trainer().custom_accelerator(cuda).max_steps(1).callback(watch).build()?;
    trainer.fit(steady(), numbers(1))?;
    Ok(notes::<Vec<(String, f64)>>(&trainer).remove(0).into_iter().collect())
}

/// Checks that a job trains rightly, and that rank 0 warns once of `obstacle`.
fn assert_sums_through_the_host(builder: TrainerBuilder, obstacle: &str) -> Result<()> {
    let task = support::script(|pair, batch, _| Ok(pair.slope(batch[0] as f32).into()));
    let rank = each_step(|ctx, _| Ok(ctx.rank()));
    let mut trainer = builder.global_batch_size(2).max_epochs(1).callback(rank).build()?;
    let (fitted, said) = diagnostics(|| trainer.fit(task, numbers(4)));
    assert_eq!(fitted?.model.values(), [-3.0, 0.0]);
    let warnings = said.lines().filter(|line| line.contains("through the host") && line.contains(obstacle));
    assert_eq!(warnings.count(), usize::from(notes::<usize>(&trainer)[0] == 0), "{said}");
    Ok(())
}

#[test]
fn with_no_visible_gpu_cuda_is_refused_and_auto_trains_on_the_cpu() -> Result<()> {
    if part().is_none() {
        run_part_under(&["env", "CUDA_VISIBLE_DEVICES="], "hidden", tempfile::tempdir()?.path())
            .assert_success();
        return Ok(());
    }
    assert!(!Cuda::is_available());
    let refused = trainer().max_steps(1).build().and_then(|mut trainer| trainer.fit(steady(), numbers(1)));
    assert_fails(refused.map(drop), &["install the GPU's driver"]);
    let accelerator = each_step(|ctx, _| Ok(ctx.options().accelerator.clone()));
    let mut trainer = quiet().accelerator("auto").max_steps(1).callback(accelerator).build()?;
    trainer.fit(steady(), numbers(1))?;
    assert_eq!(notes::<String>(&trainer), ["cpu"]);
    Ok(())
}
