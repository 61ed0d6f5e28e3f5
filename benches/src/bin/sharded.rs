//! Times Adam on 50 million parameters under a strategy and prints one JSON line, as
//! `peers/fairscale_peer.py` does.

use std::time::Instant;

use burn::nn::{Linear, LinearConfig};
use burn::tensor::Distribution;
use burn::tensor::activation::relu;
use clap::Parser;
use fulmen::StepReport;
use fulmen::prelude::*;
use fulmen_benches::timed_trainer;
use serde_json::json;

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

const LAYERS: usize = 12;
const WIDTH: usize = 2048;
const GLOBAL_BATCH: usize = 64;
const WARMUP: usize = 2;
const MIB: f64 = (1 << 20) as f64;

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value = "sharded")]
    strategy: String,
    /// Processes, which share the global batch and the cores.
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// Timed steps.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

#[derive(Default)]
struct Wide {
    step_ends: Vec<Instant>,
    /// Each rank's, before the checkpoint is taken.
    peak_mib: Vec<f64>,
    is_first_rank: bool,
}

impl Task for Wide {
    type Model = Vec<Linear>;
    type Batch = usize;

    fn configure_model(&self, device: &Device) -> Result<Self::Model> {
        Ok((0..LAYERS).map(|_| LinearConfig::new(WIDTH, WIDTH).init(device)).collect())
    }

    fn configure_optimizers(&self, _: &Self::Model, _: &Plan) -> Result<Optimization> {
        Ok(Optimization::adam(1e-4))
    }

    fn training_step(&self, layers: &Self::Model, rows: usize, step: &mut Step) -> Result<Loss> {
        let x = Tensor::<2>::random([rows, WIDTH], Distribution::Default, step.device());
        let y = layers.iter().fold(x.clone(), |x, layer| relu(layer.forward(x)));
        let loss = (y - x).square().mean();
        step.log("train_loss", &loss);
        Ok(loss.into())
    }

    fn as_callback(&mut self) -> Option<&mut dyn Callback> {
        Some(self)
    }
}

impl Callback for Wide {
    fn on_train_batch_end(&mut self, ctx: &mut Context, _: &StepReport) -> Result<()> {
        self.step_ends.push(Instant::now());
        let peak = ctx.device_stats().concat().into_iter().find(|(name, _)| name == "peak_resident_bytes");
        self.peak_mib = ctx.all_gather(peak.map_or(f64::NAN, |(_, bytes)| (bytes / MIB).round()))?;
        self.is_first_rank = ctx.is_global_zero();
        Ok(())
    }
}

fn main() -> Result<()> {
    let Arguments { strategy, ranks, steps } = Arguments::parse();
    let (root, all_steps) = (tempfile::tempdir()?, WARMUP + steps as usize);
    // The one checkpoint, at the end, shows how much optimizer state each rank has.
    let builder = timed_trainer(root.path()).enable_checkpointing(true).max_steps(all_steps as u64);
    let mut trainer = builder.strategy(&strategy).devices(ranks).global_batch_size(GLOBAL_BATCH).build()?;
    let loader = Source::from_fn(2 * all_steps * GLOBAL_BATCH, Ok).collate(|rows, _| rows.len());
    let fitted = trainer.fit(Wide::default(), loader)?;

    let Wide { step_ends, peak_mib, is_first_rank: true } = fitted.task else { return Ok(()) };
    let last = fitted.last_checkpoint.unwrap_or_default();
    let state_mib = |rank| {
        let own = last.join(format!("optimizer-{rank}.safetensors")).metadata();
        Ok((own.or_else(|_| last.join("state.safetensors").metadata())?.len() as f64 / MIB).round())
    };
    let report = json!({
        "strategy": strategy,
        "ranks": ranks,
        "ms_per_step": ((step_ends[all_steps - 1] - step_ends[WARMUP - 1]) / steps).as_secs_f64() * 1e3,
        "state_mib": (0..ranks).map(state_mib).collect::<Result<Vec<_>>>()?,
        "peak_rss_mib": peak_mib,
        "last_loss": fitted.metrics["train_loss"],
    });
    println!("{report}");
    Ok(())
}
