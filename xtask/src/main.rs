//! Fulmen's development commands.

mod api;
mod bench;
mod ci;
mod gpu;
mod gpu_check;
mod layers;
mod metadata;
mod modules;
mod optional;
mod package;
mod platforms;
mod programs;
mod report;
mod setup;
mod shell;
mod stress;
mod tpu;
#[cfg(test)]
mod workflow;

use std::process::ExitCode;

use clap::Parser;

use crate::shell::Shell;

/// Fulmen's development commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Records additions to the public API in `api/`.
    Api {
        /// Also records lines that have gone, for a change that you know breaks no program.
        #[arg(long)]
        accept_losses: bool,
    },
    /// Runs the transformer benchmark, and fails if its loss, speed or memory is worse than the stored figures.
    Bench(bench::Arguments),
    /// Runs every check whose tools are present. With CI=true, a skipped check fails.
    Ci {
        /// Runs only these checks.
        #[arg(value_parser = clap::builder::PossibleValuesParser::new(ci::names()))]
        only: Vec<String>,
    },
    /// Runs the tests under SLURM and across network namespaces. It needs root, and installs their packages.
    Cluster,
    /// Feeds damaged input to each parser.
    Fuzz {
        /// The time for each.
        #[arg(long, default_value_t = 180)]
        seconds: u64,
    },
    /// Builds for `cuda` and `xla`, and runs their tests and the comparison with Lightning. What needs a GPU is skipped without one.
    Gpu {
        /// Packs the same into an archive for a host with no Rust, and runs nothing.
        #[arg(long)]
        bundle: bool,
        /// Runs the same script on tiny models, with wgpu in place of CUDA and with XLA's CPU plugin.
        #[arg(long, conflicts_with = "bundle")]
        rehearse: bool,
    },
    /// Has XLA compile the steps of four models for an H100, and prints the memory that each takes. It needs no GPU.
    GpuCheck,
    /// Packages the crates, builds each feature alone, and trains with new projects that depend on them.
    Package,
    /// Type-checks the default build for Windows and macOS, tests the kernels on NEON under qemu, and trains under wine.
    Platforms {
        /// Runs only these checks.
        #[arg(value_parser = clap::builder::PossibleValuesParser::new(platforms::names()))]
        only: Vec<String>,
    },
    /// Installs what the optional checks need.
    Setup,
    /// Kills, signals and fills the disk of random runs, and compares each with an unbroken one.
    Soak {
        /// How many runs.
        #[arg(long, default_value_t = 200)]
        runs: u64,
        /// The seed of the first. Each later run has the next.
        #[arg(long, default_value_t = 0)]
        seed: u64,
        /// Instead kills, freezes, cuts off and replaces the ranks of runs with `min_ranks`.
        #[arg(long)]
        lost_ranks: bool,
    },
    /// Has libtpu compile the examples' training steps, and prints the memory that each takes. It needs no TPU.
    TpuCheck {
        /// What to compile for.
        #[arg(default_values = ["v4:2x2x1", "v5e:2x2", "v6e:2x2"])]
        topologies: Vec<String>,
    },
}

fn main() -> ExitCode {
    let command = Command::parse();
    let outcome = Shell::new().and_then(|shell| match command {
        Command::Api { accept_losses } => api::record(&shell, accept_losses),
        Command::Bench(arguments) => bench::run(&shell, &arguments),
        Command::Ci { only } => ci::run(&shell, &only),
        Command::Cluster => ci::cluster(&shell),
        Command::Fuzz { seconds } => stress::fuzz(&shell, seconds),
        Command::Gpu { rehearse: true, .. } => gpu::rehearse(&shell),
        Command::Gpu { bundle: true, .. } => gpu::bundle(&shell),
        Command::Gpu { .. } => gpu::run(&shell),
        Command::GpuCheck => gpu_check::run(&shell),
        Command::Package => package::run(&shell),
        Command::Platforms { only } => platforms::run(&shell, &only),
        Command::Soak { runs, seed, lost_ranks } => stress::soak(&shell, runs, seed, lost_ranks),
        Command::Setup => setup::run(&shell),
        Command::TpuCheck { topologies } => tpu::run(&shell, &topologies),
    });
    outcome
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
