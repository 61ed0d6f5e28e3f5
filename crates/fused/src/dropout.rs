//! Dropout's mask, which each pass computes anew from a seed, so that none is stored.
//!
//! With `a` and `b` the seed's two numbers times [`SEED_RANGE`], the element at a row and a column is kept if
//! `mix(mix(row ^ mix(a)) + b + column * COLUMN_STEP)` is at least the [`threshold`]. All wraps around in 32 bits.

use burn::tensor::{DType, Device, Distribution, Tensor};

/// An f32 between 0 and 1 has this many values.
pub const SEED_RANGE: f32 = (1 << 24) as f32;

/// 2³² over the golden ratio.
pub const COLUMN_STEP: u32 = 0x9e37_79b9;

/// `mix` is MurmurHash3's finalizer: for each pair, `x ^= x >> shift` and `x *= factor`.
pub const MIX: [(u32, u32); 3] = [(16, 0x85eb_ca6b), (13, 0xc2b2_ae35), (16, 1)];

/// Draws from the generator of a `device` without autodiff.
pub fn seed(device: &Device) -> Tensor<1> {
    Tensor::random([2], Distribution::Default, (device, DType::F32))
}

/// The least hash of an element that is kept.
pub fn threshold(probability: f64) -> u32 {
    (probability * 2_f64.powi(32)) as u32
}
