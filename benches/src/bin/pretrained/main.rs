//! Times the fine-tuning of a pretrained model and prints one JSON line, as `peers/pretrained_peer.py` does.

mod data;
mod task;

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::ensure;
use clap::{Parser, ValueEnum};
use data::Dataset;
use fulmen::models::Pretrained;
use fulmen::options::Precision;
use fulmen::prelude::*;
use fulmen_benches::{peak_resident_mib, timed_trainer};
use task::FineTune;

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

const WARMUP: usize = 2;

#[derive(Parser)]
struct Arguments {
    workload: Workload,
    /// The folder of Fashion-MNIST's gzipped IDX files (resnet), or a text file.
    #[arg(long)]
    data: PathBuf,
    #[arg(long, default_value = "32-true", value_parser = |name: &str| serde_json::from_value::<Precision>(name.into()))]
    precision: Precision,
    #[arg(long, default_value = "auto")]
    strategy: String,
    /// They share the global batch and the cores.
    #[arg(long, default_value_t = 1)]
    devices: usize,
    /// Timed steps.
    #[arg(long, default_value = "5")]
    steps: NonZero<usize>,
    /// In place of the workload's global batch.
    #[arg(long)]
    batch_size: Option<NonZero<usize>>,
    /// In place of the workload's tokens, or pixels on a side.
    #[arg(long)]
    size: Option<NonZero<usize>>,
    /// Does not shuffle, so that the losses can be compared with the peer's.
    #[arg(long)]
    in_order: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    Gpt2,
    Llama,
    Lora,
    Bert,
    Resnet,
}

impl Workload {
    /// The model, the global batch, and the tokens or the pixels on a side.
    fn definition(self) -> (&'static str, usize, usize) {
        match self {
            Self::Gpt2 => ("distilbert/distilgpt2", 4, 128),
            Self::Llama | Self::Lora => ("HuggingFaceTB/SmolLM2-135M", 4, 128),
            Self::Bert => ("distilbert/distilbert-base-uncased", 8, 64),
            Self::Resnet => ("timm/resnet18.a1_in1k", 32, 112),
        }
    }
}

fn main() -> Result<()> {
    let launched = Instant::now();
    let arguments = Arguments::parse();
    let (workload, path) = (arguments.workload, &arguments.data);
    let (name, batch_size, size) = workload.definition();
    let batch_size = arguments.batch_size.map_or(batch_size, NonZero::get);
    let size = arguments.size.map_or(size, NonZero::get);

    let model = Pretrained::open(name)?;
    let classes = |count: usize| Vec::from_iter((0..count).map(|class| class.to_string()));
    let (data, pretrained) = match workload {
        Workload::Resnet => (Dataset::images(path, size)?, model.with_labels(&classes(10))?),
        Workload::Bert => {
            let data = Dataset::LabelledText { tokens: data::tokens(path, &model)?, context: size };
            (data, model.with_labels(&classes(2))?)
        }
        _ => (Dataset::Text { tokens: data::tokens(path, &model)?, context: size }, model),
    };
    ensure!(data.len() >= batch_size, "{} has less than one batch; give more", path.display());

    let items = Source::from_fn(data.len(), Ok);
    let loader = items.collate(move |items, device| data.collate(&items, device)).drop_last(true);
    let loader = if arguments.in_order { loader } else { loader.shuffle() };
    let root = tempfile::tempdir()?;
    let builder = timed_trainer(root.path())
        .precision(arguments.precision)
        .strategy(&arguments.strategy)
        .devices(arguments.devices)
        .global_batch_size(batch_size)
        .max_steps((WARMUP + arguments.steps.get()) as u64);
    let fitted = builder
        .build()?
        .fit(FineTune { workload, pretrained, step_ends: Vec::new(), losses: Vec::new() }, loader)?;

    if let ends @ [first, ..] = &fitted.task.step_ends[..] {
        let mut steps = Vec::from_iter(ends[WARMUP - 1..].array_windows().map(|&[start, end]| end - start));
        steps.sort();
        let median = (steps[steps.len() / 2] + steps[(steps.len() - 1) / 2]) / 2;
        let report = serde_json::json!({
            "ms_per_step": median.as_secs_f64() * 1e3,
            "first_step_s": (*first - launched).as_secs_f64(),
            "peak_rss_mib": peak_resident_mib()?,
            "last_loss": fitted.metrics["train_loss"],
            "losses": fitted.task.losses,
        });
        println!("{report}");
    }
    Ok(())
}
