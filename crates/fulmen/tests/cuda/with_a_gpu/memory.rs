//! Running out of the GPU's memory.

use burn::tensor::Distribution;
use fulmen::prelude::*;

use crate::out_of_memory::assert_is_reported_and_survived;
use crate::support::{Script, script};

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
