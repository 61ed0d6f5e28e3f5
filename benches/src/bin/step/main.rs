//! Times the training step of a model with random weights on a GPU or on the lazy device, and prints a line of JSON.
//! After a profile it prints the line again, with the kernels.

mod devices;
#[cfg(feature = "tpu")]
mod idle;
#[path = "../../../../crates/fulmen/examples/transformer/model.rs"]
#[allow(dead_code, reason = "the example uses the rest")]
mod language_model;
mod meter;
#[cfg(feature = "wgpu")]
#[path = "../../../../crates/fulmen/tests/wgpu/unfused.rs"]
mod unfused;
mod workload;

use std::process::ExitCode;

use fulmen::cli::Cli;
use fulmen::prelude::*;
use meter::Meter;
use serde::{Deserialize, Serialize};
use workload::{Batch, Model, Workload};

#[global_allocator]
static ALLOCATOR: fulmen::ReusingAllocator = fulmen::ReusingAllocator;

#[derive(clap::Args, Clone, Copy, Serialize, Deserialize)]
struct Arguments {
    /// The network
    #[arg(long, default_value = "gpt-large")]
    model: Model,
    /// Makes the model narrow and its sequences short, which leaves the number of operations as it is
    #[arg(long)]
    tiny: bool,
    /// In place of a language model's own number
    #[arg(long)]
    layers: Option<usize>,
    /// Steps before the timed ones
    #[arg(long, default_value_t = 5)]
    warmup: u64,
    /// Timed steps
    #[arg(long, default_value_t = 20)]
    steps: u64,
    /// Steps after those, in which each kernel is counted and timed
    #[arg(long, default_value_t = 0)]
    profile: u64,
    /// Runs on `wgpu` with burn's operations and optimizer alone
    #[arg(long)]
    unfused: bool,
    /// Records a language model's every step on a lazy device, where `ops::jit` would replay it
    #[arg(long)]
    no_jit: bool,
    /// Runs on a lazy device that computes nothing, so that a step takes only the host's time
    #[arg(long)]
    idle_device: bool,
}

impl Arguments {
    fn workload(&self) -> Workload {
        Workload { model: self.model, is_tiny: self.tiny, layers: self.layers, is_replayed: !self.no_jit }
    }
}

fn setup(arguments: &Arguments) -> Result<(Workload, Data<Batch>)> {
    anyhow::ensure!(arguments.warmup.min(arguments.steps) > 0, "--warmup and --steps must each be 1 or more");
    let workload = arguments.workload();
    Ok((workload, Data::new().train(workload.loader())))
}

fn main() -> ExitCode {
    Cli::new(setup)
        .defaults_for(|arguments: &Arguments, options| {
            let steps = arguments.warmup + arguments.steps + arguments.profile;
            options.max_steps = Some(steps.into());
            (options.enable_checkpointing, options.enable_logging) = (false, false);
            // A log step has a graph of its own, which XLA would compile among the timed steps.
            options.log_every_n_steps = steps + 1;
            (options.enable_progress_bar, options.enable_model_summary) = (false, false);
        })
        .trainer(|&arguments, trainer| devices::choose(arguments, trainer).callback(Meter::new(arguments)))
        .run()
}
