//! Fulmen's development commands.

mod bench;
mod ci;
mod gpu;
mod layers;
mod optional;
mod programs;
mod report;
mod setup;
mod shell;
mod tpu;

use std::process::ExitCode;

use clap::Parser;

use crate::shell::Shell;

/// Fulmen's development commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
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
    /// Builds with CUDA, and runs its tests and the comparison with Lightning. What needs a GPU is skipped without one.
    Gpu {
        /// Packs the same into an archive for a host with no Rust, and runs nothing.
        #[arg(long)]
        bundle: bool,
    },
    /// Installs what the optional checks need.
    Setup,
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
        Command::Bench(arguments) => bench::run(&shell, &arguments),
        Command::Ci { only } => ci::run(&shell, &only),
        Command::Cluster => ci::cluster(&shell),
        Command::Gpu { bundle } => gpu::run(&shell, bundle),
        Command::Setup => setup::run(&shell),
        Command::TpuCheck { topologies } => tpu::run(&shell, &topologies),
    });
    outcome
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
