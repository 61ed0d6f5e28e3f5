//! `cargo xtask bench`: the transformer benchmark, and the comparisons with Lightning and JAX.

mod corpus;
mod harness;
mod jax;
mod lightning;
mod thresholds;
mod transformer;

use std::path::PathBuf;

use anyhow::Result;

use crate::report;
use crate::shell::Shell;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Compares every workload with Lightning instead, and the small ones with burn-train and a hand-written loop.
    #[arg(long, group = "peer")]
    vs_lightning: bool,
    /// Compares `cnn` and `gpt` on XLA's CPU plugin with JAX instead.
    #[arg(long, group = "peer")]
    vs_jax: bool,
    /// Compares only these workloads.
    #[arg(long, requires = "peer", value_delimiter = ',', value_parser = harness::WORKLOADS.map(|workload| workload.name))]
    only: Vec<String>,
    /// How often the sides alternate.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The text for the transformers [default: a made-up one with WikiText-2's vocabulary size].
    #[arg(long, value_name = "FILE", requires = "peer")]
    text: Option<PathBuf>,
    /// The folder of Fashion-MNIST's gzipped IDX files [default: Debian's, which is installed].
    #[arg(long, value_name = "DIR", requires = "peer")]
    images: Option<PathBuf>,
    /// Also writes the comparison with Lightning to this file.
    #[arg(long, value_name = "FILE", requires = "vs_lightning")]
    json: Option<PathBuf>,
}

pub(crate) fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    report::environment(shell);
    match arguments {
        Arguments { vs_lightning: true, .. } => lightning::run(shell, arguments),
        Arguments { vs_jax: true, .. } => jax::run(shell, arguments),
        Arguments { rounds, .. } => transformer::run(shell, *rounds),
    }
}

/// For an even count, the upper of the two middle values.
fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
