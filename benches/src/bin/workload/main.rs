//! Times one workload and prints one JSON line, as `peers/lightning_peer.py` does.

#[cfg(feature = "burn-train")]
mod by_burn_train;
mod by_fulmen;
mod by_hand;
mod data;
#[path = "../../../../crates/fulmen/examples/transformer/model.rs"]
#[allow(dead_code, reason = "the example uses the rest")]
mod language_model;
mod model;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use clap::{Parser, ValueEnum, value_parser};
use data::Dataset;
use fulmen_benches::peak_resident_mib;
use model::Layers;

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

const WARMUP: usize = 5;

#[derive(Parser)]
struct Arguments {
    workload: Workload,
    /// The folder of Fashion-MNIST's gzipped IDX files (mlp, cnn), or a text file (gpt, fairscale).
    #[arg(long, required_if_eq_any = ["mlp", "cnn", "gpt", "fairscale"].map(|name| ("workload", name)))]
    data: Option<PathBuf>,
    #[arg(long, default_value = "fulmen")]
    driver: Driver,
    #[arg(long, default_value = "tuned")]
    layers: Layers,
    #[arg(long, default_value = "cpu")]
    accelerator: String,
    #[arg(long, default_value = "auto")]
    strategy: String,
    /// They share the global batch and the cores.
    #[arg(long, default_value_t = 1)]
    devices: usize,
    /// Timed steps.
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    steps: u32,
    /// Offers each item so many times in an epoch, which shows what a larger dataset costs the trainer.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    repeat_data: u16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Workload {
    Overhead,
    Mlp,
    Cnn,
    Gpt,
    Fairscale,
}

impl Workload {
    /// The `fairscale` workload's limit on each gradient's values.
    const CLIP: f64 = 0.05;

    fn batch_size(self) -> usize {
        match self {
            Self::Overhead => 1,
            Self::Mlp => 128,
            Self::Cnn => 64,
            Self::Gpt => 16,
            Self::Fairscale => 20,
        }
    }

    fn learning_rate(self) -> f64 {
        if self == Self::Fairscale { 0.01 } else { 1e-3 }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Driver {
    Fulmen,
    /// A loop over burn's own optimizer, on one batch.
    HandLoop,
    #[cfg(feature = "burn-train")]
    BurnTrain,
}

/// What every driver is given.
#[derive(Clone)]
struct Job {
    workload: Workload,
    layers: Layers,
    data: Arc<Dataset>,
    /// With the warm-up.
    steps: usize,
    marks: Arc<Mutex<Marks>>,
}

/// When the first step, the warm-up and the latest step ended.
#[derive(Default)]
struct Marks {
    steps: usize,
    times: [Option<Instant>; 3],
}

impl Job {
    fn end_step(&self) {
        let mut marks = self.marks.lock().expect("nothing panics while it holds the lock");
        marks.steps += 1;
        let (steps, now) = (marks.steps, Some(Instant::now()));
        for (time, step) in marks.times.iter_mut().zip([1, WARMUP, self.steps]) {
            *time = if steps == step { now } else { *time };
        }
    }
}

fn main() -> Result<()> {
    let launched = Instant::now();
    let arguments = Arguments::parse();
    let Arguments { workload, layers, steps, .. } = arguments;
    let data = Arc::new(Dataset::read(workload, &arguments.data.clone().unwrap_or_default())?);
    let job = Job { workload, layers, data, steps: WARMUP + steps as usize, marks: Arc::default() };
    let last_loss = match arguments.driver {
        Driver::Fulmen => by_fulmen::train(&job, &arguments)?,
        Driver::HandLoop => Some(by_hand::train(&job)),
        #[cfg(feature = "burn-train")]
        Driver::BurnTrain => Some(by_burn_train::train(&job)?),
    };
    let times = job.marks.lock().expect("training is over").times;
    if let (Some(last_loss), [Some(first), Some(warm), Some(last)]) = (last_loss, times) {
        let report = serde_json::json!({
            "ms_per_step": ((last - warm) / steps).as_secs_f64() * 1e3,
            "first_step_s": (first - launched).as_secs_f64(),
            "peak_rss_mib": peak_resident_mib()?,
            "last_loss": last_loss,
        });
        println!("{report}");
    }
    Ok(())
}
