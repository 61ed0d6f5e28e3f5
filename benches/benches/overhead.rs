//! The trainer's cost per step: a 32→2 linear model on one row, against a hand-written burn loop.
//!
//! The hand-written loop reuses one batch. The trainer also shuffles, loads, collates and logs to CSV.
#![allow(missing_docs, reason = "criterion's macros define undocumented functions")]

use burn::nn::{Linear, LinearConfig};
use burn::optim::{GradientsParams, SgdConfig};
use criterion::{Criterion, criterion_group, criterion_main};
use fulmen::prelude::*;
use fulmen_benches::timed_trainer;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const LR: f64 = 1e-3;

type Row = [f32; 32];
type Batch = (Tensor<2>, Tensor<2>);

fn row(index: usize) -> Row {
    std::array::from_fn(|column| ((32 * index + column) as f32).sin())
}

fn collate(rows: Vec<Row>, device: &Device) -> Batch {
    (
        Tensor::from_data(TensorData::new(rows.concat(), [rows.len(), 32]), device),
        Tensor::ones([rows.len(), 2], device),
    )
}

fn loss(layer: &Linear, (x, y): Batch) -> Tensor<1> {
    (layer.forward(x) - y).square().mean()
}

struct Regression;

impl Task for Regression {
    type Model = Linear;
    type Batch = Batch;

    fn configure_model(&self, device: &Device) -> Result<Linear> {
        Ok(LinearConfig::new(32, 2).init(device))
    }

    fn configure_optimizers(&self, _: &Linear, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::sgd(LR))
    }

    fn training_step(&self, layer: &Linear, batch: Batch, step: &mut Step) -> Result<Loss> {
        let loss = loss(layer, batch);
        step.log("train_loss", &loss);
        Ok(loss.into())
    }
}

fn overhead(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("overhead");

    let device = Device::flex().autodiff();
    let (batch, mut optimizer) = (collate(vec![row(0)], &device), SgdConfig::new().init());
    let mut layer = Some(LinearConfig::new(32, 2).init(&device));
    group.bench_function("hand-written loop", |bencher| {
        bencher.iter(|| {
            layer = layer.take().map(|layer| {
                let gradients = GradientsParams::from_grads(loss(&layer, batch.clone()).backward(), &layer);
                optimizer.step(LR, layer, gradients)
            });
        });
    });

    let root = tempfile::tempdir().unwrap();
    let mut trainer = timed_trainer(root.path()).build().unwrap();
    let mut fit = trainer
        .start(Regression, Source::items((0..8192).map(row).collect()).collate(collate).shuffle())
        .unwrap();
    group.bench_function("fulmen", |bencher| bencher.iter(|| fit.step().unwrap()));
    fit.finish().unwrap();
}

criterion_group!(benches, overhead);
criterion_main!(benches);
