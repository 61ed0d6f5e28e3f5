//! The trainer's cost per step: a 32→2 linear model on one row, against a hand-written burn loop.
//!
//! The hand-written loop reuses one batch. The trainer also shuffles, loads, collates and logs to CSV.
#![allow(missing_docs, reason = "criterion's macros define undocumented functions")]

use std::time::{Duration, Instant};

use burn::nn::{Linear, LinearConfig};
use burn::optim::{GradientsParams, SgdConfig};
use criterion::{Criterion, criterion_group, criterion_main};
use fulmen::prelude::*;
use fulmen_benches::timed_trainer;

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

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

fn hand_written_loop() -> impl FnMut() {
    let device = Device::flex().autodiff();
    let (batch, mut optimizer) = (collate(vec![row(0)], &device), SgdConfig::new().init());
    let mut layer = Some(LinearConfig::new(32, 2).init(&device));
    move || {
        layer = layer.take().map(|layer| {
            let gradients = GradientsParams::from_grads(loss(&layer, batch.clone()).backward(), &layer);
            optimizer.step(LR, layer, gradients)
        });
    }
}

fn time(steps: u64, mut step: impl FnMut()) -> Duration {
    let start = Instant::now();
    (0..steps).for_each(|_| step());
    start.elapsed()
}

fn overhead(criterion: &mut Criterion) {
    let root = tempfile::tempdir().unwrap();
    let mut trainer = timed_trainer(root.path()).build().unwrap();
    let loader = Source::items((0..8192).map(row).collect()).collate(collate).shuffle();
    let mut fit = trainer.start(Regression, loader).unwrap();
    let (mut by_hand, mut by_fulmen) = (hand_written_loop(), || assert!(fit.step().unwrap()));

    let mut group = criterion.benchmark_group("overhead");
    group.bench_function("hand-written loop", |bencher| bencher.iter(&mut by_hand));
    group.bench_function("fulmen", |bencher| bencher.iter(&mut by_fulmen));
    // A machine's speed can drift by more than the difference between two benchmarks, so this one alternates.
    group.bench_function("difference", |bencher| {
        bencher.iter_custom(|steps| {
            const TURN: u64 = 200;
            let turns = steps.div_ceil(TURN);
            let times = (0..turns).map(|_| (time(TURN, &mut by_fulmen), time(TURN, &mut by_hand)));
            let (ours, theirs) =
                times.fold((Duration::ZERO, Duration::ZERO), |sum, turn| (sum.0 + turn.0, sum.1 + turn.1));
            // Criterion takes only positive times, and a stall in the other loop can make a sample negative.
            ours.saturating_sub(theirs)
                .mul_f64(steps as f64 / (turns * TURN) as f64)
                .max(Duration::from_nanos(1))
        });
    });
    fit.finish().unwrap();
}

criterion_group!(benches, overhead);
criterion_main!(benches);
