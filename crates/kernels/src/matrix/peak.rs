//! The speed that no product can exceed.

use std::time::Instant;

use burn::tensor::DType;

use super::{HEIGHT, Microkernel};
use crate::threads;

/// Measures the GFLOP/s of all threads on nothing but the multiply-adds of a product in `dtype`. It is the best of
/// many short trials, and takes about a second.
pub fn peak_gflops(dtype: DType) -> f64 {
    const STEPS: usize = 4 << 20;
    let (microkernel, threads) = (Microkernel::new(dtype), threads::available());
    let in_step = 2 * HEIGHT * microkernel.width * if microkernel.is_paired { 2 } else { 1 };
    let trial = |_| {
        let start = Instant::now();
        threads::map(0..threads, |_, _| microkernel.multiply_registers(STEPS));
        (threads * STEPS * in_step) as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    (0..100).map(trial).fold(0.0, f64::max)
}
