//! The loader and the optimizer, each as the only work of a step.
#![allow(missing_docs, reason = "criterion's macros define undocumented functions")]

use burn::module::Param;
use burn::optim::AdamWConfig;
use criterion::{Criterion, criterion_group, criterion_main};
use fulmen::prelude::*;
use fulmen_benches::timed_trainer;

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

const PIXELS: usize = 784;

/// So many weights, each of which has a gradient of 1.
struct Weights(usize, fn() -> Optimization);

impl Task for Weights {
    type Model = Param<Tensor<1>>;
    type Batch = Tensor<1>;

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok(Param::from_tensor(Tensor::zeros([self.0], device)))
    }

    fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
        Ok(self.1())
    }

    fn training_step(&self, weights: &Self::Model, _: Tensor<1>, _: &mut Step) -> Result<Loss> {
        Ok(weights.val().sum().into())
    }
}

fn time_steps(criterion: &mut Criterion, name: &str, task: Weights, loader: DataLoader<Tensor<1>>) {
    let root = tempfile::tempdir().unwrap();
    let mut trainer = timed_trainer(root.path()).build().unwrap();
    let mut fit = trainer.start(task, loader).unwrap();
    criterion.bench_function(name, |bencher| bencher.iter(|| assert!(fit.step().unwrap())));
    fit.finish().unwrap();
}

fn images(count: usize) -> DataLoader<Tensor<1>> {
    let images = Source::from_fn(count, |index| Ok(vec![index as f32; PIXELS]));
    images.collate(|images, device| Tensor::from_data(&images.concat()[..], device)).shuffle()
}

fn loader(criterion: &mut Criterion) {
    for (items, workers) in [(60_000, 0), (600_000, 0), (60_000, 1)] {
        let loader = images(items).batch_size(128).num_workers(workers);
        let name = format!("loader/{items} items, {workers} workers");
        time_steps(criterion, &name, Weights(1, || Optimization::sgd(1e-3)), loader);
    }
}

fn optimizer(criterion: &mut Criterion) {
    let burns = || Optimization::new(AdamWConfig::new().build(), 1e-3);
    time_steps(criterion, "optimizer/burn's AdamW", Weights(1 << 20, burns), images(1000));
    time_steps(
        criterion,
        "optimizer/fused AdamW",
        Weights(1 << 20, || Optimization::adamw(1e-3)),
        images(1000),
    );
}

criterion_group!(benches, loader, optimizer);
criterion_main!(benches);
