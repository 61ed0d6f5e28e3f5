//! Each tuned layer against burn's own, forward and backward, and the matrix product against the libraries'.
#![allow(missing_docs, reason = "criterion's macros define undocumented functions")]

use std::time::Instant;

use burn::nn::attention::{MhaInput, MultiHeadAttentionConfig, generate_autoregressive_mask};
use burn::nn::conv::Conv2dConfig;
use burn::nn::loss::CrossEntropyLoss;
use burn::nn::pool::MaxPool2dConfig;
use burn::nn::{Gelu, LayerNormConfig, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::Distribution;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use fulmen::kernels::{Sequences, Tuned, linear_cross_entropy};

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

fn compare<const D: usize, const E: usize>(
    criterion: &mut Criterion,
    (name, shape): (&str, [usize; D]),
    stock: impl Fn(Tensor<D>) -> Tensor<E>,
    tuned: impl Fn(Tensor<D>) -> Tensor<E>,
) {
    let x = Tensor::random(shape, Distribution::Normal(0.0, 1.0), &Device::flex().autodiff()).require_grad();
    let mut group = criterion.benchmark_group(name);
    group.sample_size(10);
    group.bench_function("stock", |bencher| bencher.iter(|| stock(x.clone()).backward()));
    group.bench_function("tuned", |bencher| bencher.iter(|| tuned(x.clone()).backward()));
}

fn layers(criterion: &mut Criterion) {
    let device = Device::flex().autodiff();
    let layer = LinearConfig::new(256, 1024).init(&device);
    compare(criterion, ("linear", [16, 128, 256]), |x| layer.forward(x), |x| layer.tuned(x));
    compare(criterion, ("gelu", [2048, 1024]), |x| Gelu::new().forward(x), |x| Gelu::new().tuned(x));
    let layer = LayerNormConfig::new(256).init(&device);
    compare(criterion, ("layer norm", [2048, 256]), |x| layer.forward(x), |x| layer.tuned(x));
    let layer = Conv2dConfig::new([32, 64], [3, 3]).with_padding(PaddingConfig2d::Same).init(&device);
    compare(criterion, ("convolution", [64, 32, 14, 14]), |x| layer.forward(x), |x| layer.tuned(x));
    let layer = MaxPool2dConfig::new([2, 2]).init();
    compare(criterion, ("pooling", [64, 32, 28, 28]), |x| layer.forward(x), |x| layer.tuned(x));

    let layer = MultiHeadAttentionConfig::new(256, 4).with_dropout(0.0).init(&device);
    let future = generate_autoregressive_mask(16, 128, &device);
    compare(
        criterion,
        ("attention", [16, 128, 256]),
        |x| layer.forward(MhaInput::self_attn(x).mask_attn(future.clone())).context,
        |x| layer.tuned(Sequences::new(x).causal()),
    );
    let (layer, targets) = (LinearConfig::new(50, 12_000).init(&device), Tensor::arange(0..700, &device));
    compare(
        criterion,
        ("cross-entropy", [700, 50]),
        |x| CrossEntropyLoss::new(None, &device).forward(layer.forward(x), targets.clone()),
        |x| linear_cross_entropy(&layer, x, targets.clone()),
    );
}

/// On one thread, in multiplications and additions. burn's product is the `gemm` crate's.
fn products(criterion: &mut Criterion) {
    let (device, one_thread) =
        (Device::flex(), rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap());
    for shape @ [rows, depth, width] in
        [[512, 576, 1536], [512, 3072, 768], [32, 576, 1536], [128, 784, 512], [128, 64, 128]]
    {
        let layer = LinearConfig::new(depth, width).with_bias(false).init(&device);
        let x = Tensor::<2>::random([rows, depth], Distribution::Default, &device);
        let (left, right) = (vec![0.5; rows * depth], vec![0.5; depth * width]);
        let mut group = criterion.benchmark_group(format!("product {rows}×{depth}×{width}"));
        group.sample_size(10).throughput(Throughput::Elements(2 * (rows * depth * width) as u64));
        let mut time = |name, product: &(dyn Fn() + Sync)| {
            let repeat = |count| {
                let start = Instant::now();
                (0..count).for_each(|_| product());
                start.elapsed()
            };
            group.bench_function(name, |bencher| {
                bencher.iter_custom(|count| one_thread.install(|| repeat(count)))
            });
        };
        time("gemm", &|| drop(layer.forward(x.clone())));
        time("matrixmultiply", &|| drop(by_matrixmultiply(&left, &right, shape)));
        time("tuned", &|| drop(layer.tuned(x.clone())));
    }
}

#[allow(unsafe_code)]
fn by_matrixmultiply(left: &[f32], right: &[f32], [rows, depth, width]: [usize; 3]) -> Vec<f32> {
    assert_eq!([left.len(), right.len()], [rows * depth, depth * width]);
    let mut product = vec![0.0; rows * width];
    let (a, b, c, long, wide) =
        (left.as_ptr(), right.as_ptr(), product.as_mut_ptr(), depth as isize, width as isize);
    // SAFETY: each matrix is dense, and has the size that is given for it.
    unsafe { matrixmultiply::sgemm(rows, depth, width, 1.0, a, long, 1, b, wide, 1, 0.0, c, wide, 1) };
    product
}

criterion_group!(benches, layers, products);
criterion_main!(benches);
