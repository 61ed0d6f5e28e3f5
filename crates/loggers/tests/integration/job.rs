//! Runs the current test again as a job, in a process with an environment of its own.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, thread};

use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

const DIRS: &str = "FULMEN_TEST_JOB_DIRS";

/// Starts the job through the command `wrapper`, if there is one. Returns its warnings.
pub(crate) fn run(wrapper: &[&str], variables: &[(&str, &str)], dirs: &[&Path]) -> String {
    let words: Vec<_> =
        wrapper.iter().map(OsString::from).chain([env::current_exe().unwrap().into()]).collect();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command.args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    command.env_clear().env(DIRS, env::join_paths(dirs).unwrap());
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let warnings = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{warnings}");
    warnings
}

/// The job's run folders, if this process is one.
pub(crate) fn dirs() -> Option<Vec<PathBuf>> {
    let dirs = env::var_os(DIRS)?;
    tracing::subscriber::set_global_default(PrintWarnings).unwrap();
    Some(env::split_paths(&dirs).collect())
}

struct PrintWarnings;

impl Subscriber for PrintWarnings {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() == Level::WARN
    }
    fn event(&self, event: &Event) {
        event.record(&mut |_: &Field, message: &dyn fmt::Debug| eprintln!("{message:?}"));
    }
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
