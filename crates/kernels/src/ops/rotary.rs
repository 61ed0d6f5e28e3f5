//! Rotary position embeddings.

use burn::tensor::{DType, FloatDType, Int, Tensor, TensorData};
use fulmen_autodiff::internal::erase;
use fulmen_fused::{Layer, rotary_frequencies};

use super::accumulator;
use crate::cpu;
use crate::fused::Fused;

/// Rotates `[batch, length, heads, size]` queries or keys by their positions, which count from 0.
///
/// As in the Llama of Hugging Face's transformers, feature `i` is paired with feature `i + size / 2` and turned by
/// `position / theta^(2i / size)`. The angles are computed in f32, whatever the type of `x`.
#[doc(alias = "rope")]
#[track_caller]
pub fn rotary_embedding(x: Tensor<4>, theta: f64) -> Tensor<4> {
    let shape @ [.., size] = x.dims();
    assert!(size.is_multiple_of(2), "rotary_embedding: the last axis of shape {shape:?} must be even");
    assert!(theta > 0.0, "rotary_embedding: theta must be above 0, not {theta}");
    if let Some(fused) = Fused::find(Layer::Rotary { theta }, &x, &[]) {
        return fused.map([Some(erase(x))]);
    }
    let frequencies = rotary_frequencies(theta, size);
    cpu::rotary_embedding(&x, &frequencies).unwrap_or_else(|| portable(x, frequencies))
}

fn portable(x: Tensor<4>, frequencies: Vec<f32>) -> Tensor<4> {
    let (length, half, device) = (x.dims()[1], frequencies.len(), x.device().without_autodiff());
    let (dtype, wide) = (x.dtype(), accumulator(x.dtype()));
    let frequencies = Tensor::from_data(TensorData::new(frequencies, [1, 1, 1, half]), (&device, DType::F32));
    let positions = Tensor::<1, Int>::arange(0..length as i64, &device).cast(FloatDType::F32);
    let angles: Tensor<4> = positions.reshape([1, length, 1, 1]) * frequencies;
    let (cos, sin) = (angles.clone().cos().cast(wide), angles.sin().cast(wide));

    let x = x.cast(wide);
    let (first, second) = (x.clone().narrow(3, 0, half), x.narrow(3, half, half));
    let halves = vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
    Tensor::cat(halves, 3).cast(dtype)
}
