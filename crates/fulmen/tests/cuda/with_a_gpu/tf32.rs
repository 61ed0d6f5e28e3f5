//! How exact f32 products are. Each test needs a process of its own, since a GPU's first use decides.

use burn::tensor::module::conv2d;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{Distribution, TensorData};
use fulmen::accelerators::Cuda;
use fulmen::prelude::*;
use fulmen::{Accelerator, Peers};

use crate::support::diagnostics;

/// f32 gives about a hundredth of this, and TF32 about ten times as much.
const BETWEEN: f32 = 2e-5;

fn open(cuda: Cuda) -> (Device, String) {
    diagnostics(|| cuda.open(Peers::alone(&[0]).seats[0]).unwrap().device())
}

/// The norm of the difference from the CPU's result, over that result's norm. The shapes suit tensor cores.
fn error_of<const D: usize>(
    gpu: &Device,
    shapes: [[usize; D]; 2],
    product: fn(Tensor<D>, Tensor<D>) -> Tensor<D>,
) -> f32 {
    let cpu = Device::flex();
    let factors =
        shapes.map(|shape| Tensor::<D>::random(shape, Distribution::Normal(0.0, 1.0), &cpu).into_data());
    let on = |device: &Device| -> TensorData {
        let [left, right] = factors.clone().map(|data| Tensor::from_data(data, device));
        product(left, right).into_data()
    };
    let [found, expected] = [gpu, &cpu].map(|device| Tensor::<D>::from_data(on(device), &cpu));
    let norm = |tensor: Tensor<D>| tensor.square().sum().sqrt().into_scalar::<f32>();
    let error = norm(found - expected.clone()) / norm(expected);
    println!("{shapes:?}: {error:.1e}");
    error
}

fn error_of_matmul(gpu: &Device) -> f32 {
    error_of(gpu, [[2048, 1024], [1024, 2048]], Tensor::matmul)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn products_and_convolutions_keep_all_of_f32() {
    let (gpu, said) = open(Cuda::default());
    assert_eq!(said, "");
    assert!(error_of_matmul(&gpu) < BETWEEN);
    let convolve = |images, weight| conv2d(images, weight, None, ConvOptions::new([1, 1], [1, 1], [1, 1], 1));
    assert!(error_of(&gpu, [[16, 64, 32, 32], [64, 64, 3, 3]], convolve) < BETWEEN);
    let (_, said) = open(Cuda::default().allow_tf32(true));
    assert!(said.contains("`allow_tf32` does nothing"), "{said}");
}

#[test]
#[ignore = "needs an NVIDIA GPU with TF32"]
fn they_round_when_that_is_allowed_and_a_later_run_is_told() {
    let (gpu, said) = open(Cuda::default().allow_tf32(true));
    assert_eq!(said, "");
    assert!((BETWEEN..1e-3).contains(&error_of_matmul(&gpu)));
    let (_, said) = open(Cuda::default());
    assert!(said.contains("may round to TF32"), "{said}");
}
