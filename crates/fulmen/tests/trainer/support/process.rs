//! Runs a part of a test in a process of its own, for signals, kills and jobs of different sizes.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

const PART: &str = "TEST_PART";
const FOLDER: &str = "TEST_FOLDER";

/// In a process started by [`run_part`], and in its ranks: which part to run, and in what folder.
pub(crate) fn part() -> Option<(String, PathBuf)> {
    Some((env::var(PART).ok()?, env::var_os(FOLDER)?.into()))
}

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
    let exe = env::current_exe().unwrap();
    let test = thread::current().name().expect("the harness names a test's thread").to_owned();
    let own = [exe.to_str().unwrap(), &test, "--exact", "--nocapture", "--include-ignored"];
    let words: Vec<_> = wrapper.iter().chain(&own).collect();
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .env(PART, name)
        .env(FOLDER, folder)
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut child = command.process_group(0).spawn().unwrap();

    // Every rank inherits the pipe, so it closes only when no process is left.
    let mut pipe = child.stderr.take().unwrap();
    let reader = thread::spawn(move || {
        let mut text = String::new();
        pipe.read_to_string(&mut text).unwrap();
        text
    });
    // Only there to turn a hang into a failure. Compiling shaders on a busy machine can take minutes.
    let deadline = Instant::now() + Duration::from_secs(600);
    while !reader.is_finished() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    let has_hung = !reader.is_finished();
    if has_hung {
        signal(-(child.id() as i32), libc::SIGKILL);
    }
    let outcome = Outcome { status: child.wait().unwrap(), stderr: reader.join().unwrap() };
    assert!(!has_hung, "the part `{name}` hung:\n{}", outcome.stderr);
    outcome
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
