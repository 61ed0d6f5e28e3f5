//! Running out of the GPU's memory.

use burn::tensor::Distribution;
use fulmen::Error;
use fulmen::callbacks::BatchSizeFinder;
use fulmen::prelude::*;

use crate::support::{Script, assert_fails, numbers, script};
use crate::trainer;

/// From 5 items on, a step asks for `count` tensors of `rows` times 4 MiB at once. It logs nothing, so the
/// trainer has no other reason to read from the GPU.
fn greedy(count: usize, rows: usize) -> Script {
    script(move |pair, batch, step| {
        let (count, shape) = if batch.len() < 5 { (1, [2, 2]) } else { (count, [rows, 1 << 20]) };
        let tensors = Vec::from_iter(
            (0..count).map(|_| Tensor::<2>::random(shape, Distribution::Default, step.device())),
        );
        let corners = tensors.iter().map(|tensor| tensor.clone().slice([0..1, 0..1]).flatten::<1>(0, 1));
        Ok(pair.slope(1.0).mul(Tensor::cat(corners.collect(), 0).sum() * 0.0 + 1.0).into())
    })
}

fn assert_is_reported_and_survived(task: impl Fn() -> Script) -> Result<()> {
    let mut trainer = trainer().max_steps(2).build()?;
    let outcome = trainer.fit(task(), numbers(16).batch_size(8));
    let error = assert_fails(outcome, &["batch_size = 4 with accumulate_grad_batches = 2"]);
    assert!(matches!(error, Error::OutOfMemory { .. }));
    assert_eq!(BatchSizeFinder::new().run(&trainer, &task, numbers(16))?, 4);
    assert_eq!(trainer.fit(task(), numbers(16).batch_size(4))?.model.values(), [-2.0, 0.0]);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn one_tensor_that_is_too_large_is_an_error_and_the_gpu_works_afterwards() -> Result<()> {
    assert_is_reported_and_survived(|| greedy(1, 1 << 18))
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn tensors_that_fill_the_memory_are_an_error_and_the_gpu_works_afterwards() -> Result<()> {
    assert_is_reported_and_survived(|| greedy(256, 1 << 9))
}
