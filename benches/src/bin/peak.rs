//! Measures the peak rate of the cores' multiply-adds, in GFLOP/s, and prints one JSON line.

use burn::tensor::DType;
use fulmen::kernels::internal::peak_gflops;

fn main() {
    println!("{}", serde_json::json!({ "f32": peak_gflops(DType::F32), "bf16": peak_gflops(DType::BF16) }));
}
