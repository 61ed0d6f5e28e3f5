//! Dropout.

use burn::tensor::{DType, Device, Distribution, Tensor};
use fulmen_autodiff::internal::erase;
use fulmen_fused::Layer;

use super::accumulator;
use crate::cpu::{self, DropoutMask};
use crate::fused::Fused;
use crate::graph::is_on_flex;

/// Zeroes each element with this probability and scales up the others, if `x` has autodiff, as it does in training.
///
/// The mask follows from the device's generator, but need not be the one that burn's `Dropout` would draw.
///
/// # Panics
/// If the probability is not at least 0 and below 1.
#[track_caller]
pub fn dropout<const D: usize>(x: Tensor<D>, probability: f64) -> Tensor<D> {
    assert!(
        (0.0..1.0).contains(&probability),
        "dropout: the probability must be at least 0 and below 1, not {probability}"
    );
    if probability == 0.0 || !x.is_autodiff() { x } else { always(x, probability) }
}

pub(super) fn always<const D: usize>(x: Tensor<D>, probability: f64) -> Tensor<D> {
    if let Some(fused) = Fused::find(Layer::Dropout { probability }, &x, &[]) {
        let seed = fulmen_fused::dropout::seed(&x.device().without_autodiff());
        return fused.with(Some(seed)).map([Some(erase(x))]);
    }
    if !is_on_flex(&x) || x.shape().num_elements() == 0 {
        return like_burn(x, probability);
    }
    let mask = DropoutMask::draw(probability);
    cpu::dropout(&x, mask).unwrap_or_else(|| {
        // The kernel's mask, so that the type does not change it.
        let (dtype, wide, ones) =
            (x.dtype(), accumulator(x.dtype()), Tensor::<D>::ones(x.shape(), (&Device::flex(), DType::F32)));
        (x.cast(wide) * cpu::dropout(&ones, mask).expect("it is f32 on Flex").cast(wide)).cast(dtype)
    })
}

/// With the same draws as burn's layer makes.
pub(super) fn like_burn<const D: usize>(x: Tensor<D>, probability: f64) -> Tensor<D> {
    let keep = 1.0 - probability;
    let kept = x.random_like(Distribution::Bernoulli(keep));
    x * kept * keep.recip()
}
