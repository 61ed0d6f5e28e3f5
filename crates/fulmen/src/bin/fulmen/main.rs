//! The `fulmen` command: the jobs around training that need no model.

mod checkpoints;
mod devices;
mod project;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Lists devices, reads checkpoints and starts projects.
#[derive(Parser)]
#[command(name = "fulmen", version)]
enum Command {
    /// Lists the accelerators, and what each finds on this machine
    Devices,
    /// Shows a checkpoint's progress, metrics and tensors
    Inspect {
        /// A checkpoint's folder, such as runs/version_0/checkpoints/last
        checkpoint: PathBuf,
    },
    /// Checks that checkpoints are whole, and fails if any is not
    Verify {
        /// The checkpoints' folders
        #[arg(required = true)]
        checkpoints: Vec<PathBuf>,
    },
    /// Writes a checkpoint's weights for PyTorch's `load_state_dict`
    Export {
        /// A checkpoint's folder
        checkpoint: PathBuf,
        /// The safetensors file to create
        output: PathBuf,
    },
    /// Starts a project that trains as it is
    New(project::Arguments),
}

fn main() -> ExitCode {
    let out = &mut io::stdout().lock();
    let outcome: Result<()> = match Command::parse() {
        Command::Devices => devices::list(out),
        Command::Inspect { checkpoint } => checkpoints::inspect(&checkpoint, out),
        Command::Verify { checkpoints } => checkpoints::verify(&checkpoints, out),
        Command::Export { checkpoint, output } => checkpoints::export(&checkpoint, &output),
        Command::New(arguments) => project::create(&arguments, out),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A broken pipe, as after `head`, is not a failure.
    if error.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    _ = writeln!(io::stderr(), "error: {error:#}");
    if matches!(error.downcast_ref(), Some(fulmen::Error::Config(_))) { 2.into() } else { ExitCode::FAILURE }
}
