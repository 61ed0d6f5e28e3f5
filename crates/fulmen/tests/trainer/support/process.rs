//! Runs a part of a test in a process of its own, for signals, kills and jobs of different sizes.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use rustix::process::{Pid, Signal, kill_process_group};

const PART: &str = "TEST_PART";
const FOLDER: &str = "TEST_FOLDER";

/// In a process started by [`run_part`], and in its ranks: which part to run, and in what folder.
pub(crate) fn part() -> Option<(String, PathBuf)> {
    Some((env::var(PART).ok()?, env::var_os(FOLDER)?.into()))
}

/// Runs a command beside some network namespaces.
#[allow(dead_code, reason = "only some builds have tests that need it")]
pub(crate) const HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/hosts.sh");

pub(crate) struct Outcome {
    pub(crate) status: ExitStatus,
    pub(crate) stderr: String,
}

/// Runs the calling test again, and waits until it and everything that it started have ended.
pub(crate) fn run_part(name: &str, folder: &Path) -> Outcome {
    run_part_under(&[], name, folder)
}

/// The same, with `wrapper` in front of the command.
pub(crate) fn run_part_under(wrapper: &[&str], name: &str, folder: &Path) -> Outcome {
    // Only there to turn a hang into a failure. Compiling shaders on a busy machine can take minutes.
    Part::start(wrapper, name, folder, Duration::from_secs(600)).finish()
}

/// A part that is running, in a process group of its own.
pub(crate) struct Part {
    child: Child,
    /// Every rank inherits the pipe that it reads, so it ends only when no process is left.
    reader: JoinHandle<String>,
    deadline: Instant,
}

impl Part {
    pub(crate) fn start(wrapper: &[&str], name: &str, folder: &Path, patience: Duration) -> Self {
        let exe = env::current_exe().unwrap();
        let test = thread::current().name().expect("the harness names a test's thread").to_owned();
        let own = [exe.to_str().unwrap(), &test, "--exact", "--nocapture", "--include-ignored"];
        let words: Vec<_> = wrapper.iter().chain(&own).collect();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).env(PART, name).env(FOLDER, folder);
        let mut child =
            command.stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0).spawn().unwrap();
        let pipe = child.stderr.take().unwrap();
        let reader = thread::spawn(move || io::read_to_string(pipe).unwrap());
        Self { child, reader, deadline: Instant::now() + patience }
    }

    pub(crate) fn leader(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn is_running(&self) -> bool {
        !self.reader.is_finished()
    }

    /// It also returns once the part has ended or is overdue.
    pub(crate) fn wait_until(&self, mut is_ready: impl FnMut() -> bool) {
        while self.is_running() && Instant::now() < self.deadline && !is_ready() {
            thread::sleep(Duration::from_millis(2));
        }
    }

    pub(crate) fn finish(mut self) -> Outcome {
        self.wait_until(|| false);
        let has_hung = self.is_running();
        if has_hung {
            _ = kill_process_group(self.leader(), Signal::KILL);
        }
        let outcome = Outcome { status: self.child.wait().unwrap(), stderr: self.reader.join().unwrap() };
        assert!(!has_hung, "a part hung, or left a process behind:\n{}", outcome.stderr);
        outcome
    }
}

impl Outcome {
    #[track_caller]
    pub(crate) fn assert_success(&self) {
        assert!(self.status.success(), "{}:\n{}", self.status, self.stderr);
    }
}

#[allow(unsafe_code)]
pub(crate) fn signal(process: i32, number: i32) {
    // SAFETY: `kill` takes no pointers.
    unsafe { libc::kill(process, number) };
}

pub(crate) fn signal_self(number: i32) {
    signal(std::process::id() as i32, number);
}

pub(crate) fn leave(folder: &Path, name: &str, value: &impl serde::Serialize) {
    fs::write(folder.join(name), serde_json::to_vec(value).unwrap()).unwrap();
}

pub(crate) fn pick_up<T: serde::de::DeserializeOwned>(folder: &Path, name: &str) -> T {
    serde_json::from_slice(&fs::read(folder.join(name)).unwrap_or_else(|_| panic!("no part left `{name}`")))
        .unwrap()
}
