//! Times the `mlp` workload through `fit` and prints one JSON line, as `peers/lightning_peer.py` does.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::activation::relu;
use clap::Parser;
use fulmen::StepReport;
use fulmen::prelude::*;
use fulmen_benches::timed_trainer;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PIXELS: usize = 28 * 28;
const WARMUP: usize = 5;

#[derive(Parser)]
struct Arguments {
    /// The folder of Fashion-MNIST's gzipped IDX files.
    #[arg(long)]
    data: PathBuf,
    /// `ddp` processes, which share the global batch and the cores.
    #[arg(long, default_value_t = 1)]
    ranks: usize,
    /// Timed steps.
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

#[derive(Default)]
struct Classifier {
    step_ends: Vec<Instant>,
    is_first_rank: bool,
}

impl Task for Classifier {
    type Model = [Linear; 3];
    type Batch = (Tensor<2>, Tensor<1, Int>);

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok([(PIXELS, 512), (512, 256), (256, 10)].map(|(from, to)| LinearConfig::new(from, to).init(device)))
    }

    fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adamw(1e-3))
    }

    fn training_step(
        &self,
        [first, second, last]: &Self::Model,
        (x, y): Self::Batch,
        step: &mut Step,
    ) -> Result<Loss> {
        let logits = last.forward(relu(second.forward(relu(first.forward(x)))));
        let loss = CrossEntropyLossConfig::new().init(step.device()).forward(logits, y);
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for Classifier {
    fn on_train_batch_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        self.step_ends.push(Instant::now());
        self.is_first_rank = ctx.is_global_zero();
        Ok(())
    }
}

fn unzip(path: &Path, header: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| flate2::read::GzDecoder::new(file).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes.split_off(header.min(bytes.len())))
}

fn main() -> Result<()> {
    let launched = Instant::now();
    let Arguments { data, ranks, steps } = Arguments::parse();
    let images = unzip(&data.join("train-images-idx3-ubyte.gz"), 16)?;
    let labels = unzip(&data.join("train-labels-idx1-ubyte.gz"), 8)?;
    let loader = Source::from_fn(labels.len(), Ok).collate(move |rows, device| {
        let mut pixels = Vec::with_capacity(rows.len() * PIXELS);
        for &row in &rows {
            pixels.extend(images[row * PIXELS..][..PIXELS].iter().map(|&pixel| f32::from(pixel) / 255.0));
        }
        let classes: Vec<_> = rows.iter().map(|&row| i32::from(labels[row])).collect();
        (
            Tensor::from_data(TensorData::new(pixels, [rows.len(), PIXELS]), device),
            Tensor::from_data(classes.as_slice(), device),
        )
    });

    let root = tempfile::tempdir()?;
    let builder = timed_trainer(root.path())
        .devices(ranks)
        .global_batch_size(128)
        .max_steps(WARMUP as u64 + u64::from(steps));
    let fitted = builder.build()?.fit(Classifier::default(), loader.shuffle().drop_last(true))?;
    let Classifier { step_ends, is_first_rank } = fitted.task;
    if is_first_rank {
        let per_step: Duration = (step_ends[step_ends.len() - 1] - step_ends[WARMUP - 1]) / steps;
        let report = serde_json::json!({
            "workload": "mlp",
            "ranks": ranks,
            "ms_per_step": per_step.as_secs_f64() * 1e3,
            "first_step_s": (step_ends[0] - launched).as_secs_f64(),
            "last_loss": fitted.metrics["train_loss"],
        });
        println!("{report}");
    }
    Ok(())
}
