//! Fulmen's development commands.

mod ci;
mod gpu;
mod layers;
mod optional;
mod report;
mod setup;
mod shell;

use std::process::ExitCode;

use clap::Parser;

use crate::shell::Shell;

/// Fulmen's development commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Runs every check whose tools are present. With CI=true, a skipped check fails.
    Ci {
        /// Runs only these checks.
        #[arg(value_parser = clap::builder::PossibleValuesParser::new(ci::names()))]
        only: Vec<String>,
    },
    /// Runs the tests under SLURM and across network namespaces. It needs root, and installs their packages.
    Cluster,
    /// Builds with CUDA and runs its tests. Those that need a GPU are skipped without one.
    Gpu,
    /// Installs what the optional checks need.
    Setup,
}

fn main() -> ExitCode {
    let command = Command::parse();
    let outcome = Shell::new().and_then(|shell| match command {
        Command::Ci { only } => ci::run(&shell, &only),
        Command::Cluster => ci::cluster(&shell),
        Command::Gpu => gpu::run(&shell),
        Command::Setup => setup::run(&shell),
    });
    outcome
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
