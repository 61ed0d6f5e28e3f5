//! The reference of `cargo xtask bench`: the `fairscale` model in a hand-written burn loop, on one batch.

#[path = "../../../crates/fulmen/examples/transformer/model.rs"]
#[allow(dead_code, reason = "the example has other models")]
mod model;

use std::time::Instant;

use burn::grad_clipping::GradientClippingConfig;
use burn::nn::loss::CrossEntropyLoss;
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use clap::Parser;
use model::LanguageModel;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const WINDOWS: usize = 20;
const CONTEXT: usize = 35;

#[derive(Parser)]
struct Arguments {
    /// Different words.
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    vocabulary: u16,
    /// Timed steps, after one that warms up.
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

fn main() {
    let Arguments { vocabulary, steps } = Arguments::parse();
    let device = Device::flex().autodiff();
    let words = Tensor::<1, Int>::arange(0..(WINDOWS * CONTEXT) as i64, &device) % i32::from(vocabulary);
    let clipping = GradientClippingConfig::Value(0.05);
    let mut optimizer = AdamConfig::new().with_grad_clipping(Some(clipping)).init();
    let mut step = |model: LanguageModel| {
        let x = model.place(model.embed(words.clone().reshape([WINDOWS, CONTEXT])));
        let loss =
            CrossEntropyLoss::new(None, &device).forward(model.score(model.encode(0, x)), words.clone());
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        optimizer.step(0.01, model, gradients)
    };

    let model = step(LanguageModel::fairscale(vocabulary.into(), CONTEXT, &device));
    let start = Instant::now();
    (0..steps).fold(model, |model, _| step(model));
    println!(
        "words_per_second {:.0}",
        f64::from(steps) * (WINDOWS * CONTEXT) as f64 / start.elapsed().as_secs_f64()
    );
}
