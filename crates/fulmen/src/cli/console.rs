//! What a process prints and how it exits. Every rank runs the program, and one speaks for all.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use fulmen_collectives::{Cluster, Launcher};
use tracing::Level;

use crate::Error;
use crate::metrics::Metrics;

const USAGE: u8 = 2;

pub(super) struct Console {
    cluster: Option<Cluster>,
    /// Once the ranks have met, rank 0 hears of every failure.
    pub(super) has_started: bool,
}

impl Console {
    /// Also sends diagnostics to stderr, unless the program has a subscriber of its own.
    pub(super) fn open() -> Self {
        // The trainer reports a launcher's malformed variables.
        let console = Self { cluster: Cluster::detect().ok().flatten(), has_started: false };
        let _ = tracing_subscriber::fmt()
            .with_writer(io::stderr)
            .with_max_level(if console.is_first() { Level::INFO } else { Level::WARN })
            .with_ansi(false)
            .with_target(false)
            .without_time()
            // It would report a closed stderr with `eprintln!`, which then panics.
            .log_internal_errors(false)
            .try_init();
        console
    }

    fn is_first_on_node(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.local_rank() == 0)
    }

    fn is_first(&self) -> bool {
        self.cluster.as_ref().is_none_or(Cluster::is_first)
    }

    /// Writes results to stdout. A reader that has left, as `head` does, is no failure.
    pub(super) fn print(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        if !self.is_first() {
            return Ok(());
        }
        let mut out = BufWriter::new(io::stdout().lock());
        match write(&mut out).and_then(|()| out.flush()) {
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.context("cannot write the results to stdout"),
        }
    }

    pub(super) fn fail(&self, error: &anyhow::Error) -> ExitCode {
        let usage = error.downcast_ref::<clap::Error>();
        // A file may be missing on one node alone, and before the start only that node knows.
        if self.is_first() || (self.is_first_on_node() && !self.has_started) {
            let _ = usage.map_or_else(|| writeln!(io::stderr(), "error: {error:#}"), clap::Error::print);
        } else if self.cluster.as_ref().is_some_and(|cluster| cluster.launcher() != Launcher::Fulmen) {
            // Launchers kill the job when one rank exits, so let rank 0 speak first.
            thread::sleep(Duration::from_secs(1));
        }
        match (usage, error.downcast_ref()) {
            (Some(help), _) if !help.use_stderr() => ExitCode::SUCCESS,
            (Some(_), _) | (_, Some(Error::Config(_))) => USAGE.into(),
            _ => ExitCode::FAILURE,
        }
    }
}

pub(super) fn write_metrics(out: &mut dyn Write, metrics: &Metrics) -> io::Result<()> {
    let width = metrics.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    metrics.iter().try_for_each(|(name, value)| writeln!(out, "{name:width$}  {}", value as f32))
}
