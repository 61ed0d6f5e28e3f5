//! What a process prints and how it exits. Every rank runs the program, but only the first prints results.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use fulmen_collectives::internal::share_failure;
use fulmen_collectives::{Cluster, Launcher};
use fulmen_core::internal::is_pipe;
use tracing::Level;

use crate::Error;
use crate::metrics::Metrics;

const USAGE: u8 = 2;

pub(super) struct Console {
    cluster: Option<Cluster>,
}

impl Console {
    /// Also sends diagnostics to stderr, unless the program has a subscriber of its own.
    pub(super) fn open() -> Self {
        // The trainer reports a launcher's malformed variables.
        let console = Self { cluster: Cluster::detect().ok().flatten() };
        let _ = tracing_subscriber::fmt()
            .with_writer(io::stderr)
            .with_max_level(if console.is_first() { Level::INFO } else { Level::WARN })
            .with_ansi(false)
            .with_target(false)
            .without_time()
            // The subscriber would report a closed stderr with `eprintln!`, which then panics.
            .log_internal_errors(false)
            .try_init();
        console
    }

    fn is_first(&self) -> bool {
        self.cluster.as_ref().is_none_or(Cluster::is_first)
    }

    /// Writes results to stdout. A broken pipe, as after `head`, is not a failure.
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
        let is_help = usage.is_some_and(|help| !help.use_stderr());
        let launcher = self.cluster.as_ref().map(Cluster::launcher);
        let mut cause = format!("{error:#}");
        if let Some(pipe) = launcher.filter(|&it| it == Launcher::Fulmen).and_then(|_| pipe_among_arguments())
        {
            cause = format!("{cause}; a spawned rank cannot read {pipe} again, so save it to a file");
        }
        let print_error = || {
            // One write, so that the lines of different ranks do not mix.
            let line = format!("error: {}{cause}\n", self.label());
            let _ = usage.map_or_else(|| io::stderr().write_all(line.as_bytes()), clap::Error::print);
        };

        // A process that was started by hand or by Kubeflow has a terminal or a log of its own.
        let always_prints =
            self.is_first() || matches!(launcher, Some(Launcher::Manual | Launcher::Kubeflow));
        if always_prints {
            print_error();
        }
        let is_reported = is_help || share_failure(&cause);
        if !always_prints && !is_reported {
            print_error();
        }
        if !always_prints && launcher != Some(Launcher::Fulmen) {
            // Launchers kill the job when one rank exits, so give rank 0 time to print first.
            thread::sleep(Duration::from_secs(1));
        }
        match (usage, error.downcast_ref()) {
            _ if is_help => ExitCode::SUCCESS,
            (Some(_), _) | (_, Some(Error::Config(_))) => USAGE.into(),
            (_, Some(Error::Signal(number))) => exit_code_after(*number),
            _ => ExitCode::FAILURE,
        }
    }

    /// A prefix that names this rank or node, unless it is rank 0.
    fn label(&self) -> String {
        let Some(cluster) = self.cluster.as_ref().filter(|_| !self.is_first()) else { return String::new() };
        cluster
            .rank()
            .map_or_else(|| format!("node {}: ", cluster.node_rank()), |rank| format!("rank {rank}: "))
    }
}

pub(super) fn exit_code_after(signal: i32) -> ExitCode {
    u8::try_from(128 + signal).map_or(ExitCode::FAILURE, ExitCode::from)
}

/// A pipe among the arguments is the likeliest reason for a spawned rank to fail where its parent did not.
fn pipe_among_arguments() -> Option<String> {
    let words = env::args_os().skip(1).filter_map(|word| word.into_string().ok());
    let mut values =
        words.map(|word| word.split_once('=').map_or(word.as_str(), |(_, value)| value).to_owned());
    values.find(|path| {
        ["/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].contains(&path.as_str()) || is_pipe(path.as_ref())
    })
}

pub(super) fn write_metrics(out: &mut dyn Write, metrics: &Metrics) -> io::Result<()> {
    let width = metrics.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    metrics.iter().try_for_each(|(name, value)| writeln!(out, "{name:width$}  {}", value as f32))
}
