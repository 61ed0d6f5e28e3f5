//! Checkpoints written on a GPU.

use std::path::Path;

use fulmen::prelude::*;
use tempfile::tempdir;

use crate::support::noisy::{self, Net, assert_close, values};
use crate::support::{Script, silent};

/// The weights after `steps` in all, with two micro-batches in each.
fn fit(task: Script<Net>, run_dir: &Path, accelerator: &str, steps: u64) -> Result<Vec<f32>> {
    let builder = silent().accelerator(accelerator).devices(1).run_dir(run_dir).resume("auto");
    let mut trainer = builder.accumulate_grad_batches(2).gradient_clip_val(0.5).max_steps(steps).build()?;
    Ok(values(&trainer.fit(task, noisy::data())?.model))
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_run_with_dropout_resumes_to_the_same_weights() -> Result<()> {
    let (whole, broken) = (tempdir()?, tempdir()?);
    let expected = fit(noisy::task(), whole.path(), "cuda", 8)?;
    fit(noisy::task(), broken.path(), "cuda", 3)?;
    assert_close(&fit(noisy::task(), broken.path(), "cuda", 8)?, &expected);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_run_moves_from_the_cpu_to_the_gpu_and_back() -> Result<()> {
    // Each backend would draw its own dropout masks.
    let task = || noisy::task().with_model(|device| Net::new(6, 0.0, device));
    let (moved, stayed) = (tempdir()?, tempdir()?);
    fit(task(), moved.path(), "cpu", 2)?;
    fit(task(), moved.path(), "cuda", 5)?;
    assert_close(&fit(task(), moved.path(), "cpu", 8)?, &fit(task(), stayed.path(), "cpu", 8)?);
    Ok(())
}
