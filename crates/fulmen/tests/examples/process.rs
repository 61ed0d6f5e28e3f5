//! Runs the built examples in a scratch folder.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Only there to turn a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|cause| panic!("{name}: {cause}"))
    }

    /// `line` is `fulmen` or an example's name, and its arguments.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(example(words.next().unwrap()));
        command.args(words).current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    pub(crate) fn output(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// The stdout of a command that succeeds.
    pub(crate) fn run(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.output(line);
        assert!(status.success(), "`{line}` ended with {status}:\n{}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    /// Checks that a command exits with `code` and one error, which holds all of `parts`.
    pub(crate) fn refuses(&self, line: &str, code: i32, parts: &[&str]) {
        let Output { status, stderr, .. } = self.output(line);
        let stderr = String::from_utf8(stderr).unwrap();
        assert_eq!(status.code(), Some(code), "`{line}`:\n{stderr}");
        assert_eq!(
            stderr.lines().filter(|line| line.starts_with("error: ")).count(),
            1,
            "`{line}`:\n{stderr}"
        );
        assert!(!stderr.contains("panicked"), "`{line}`:\n{stderr}");
        for part in parts {
            assert!(stderr.contains(part), "`{line}` did not say {part:?}:\n{stderr}");
        }
    }

    pub(crate) fn start(&self, line: &str) -> Running {
        let log = self.path("stderr.log");
        let child = self.command(line).stdout(Stdio::null()).stderr(File::create(&log).unwrap()).spawn();
        Running { child: child.unwrap(), log }
    }

    pub(crate) fn summary(&self, run: &str) -> serde_json::Value {
        serde_json::from_str(&self.read(&format!("{run}/summary.json"))).unwrap()
    }

    pub(crate) fn metric(&self, run: &str, name: &str) -> f64 {
        self.summary(run)["metrics"][name].as_f64().unwrap_or_else(|| panic!("{run} has no {name}"))
    }

    /// The step of each whole row that `metrics.csv` has so far.
    pub(crate) fn logged_steps(&self, run: &str) -> Vec<u64> {
        let text = fs::read_to_string(self.path(run).join("metrics.csv")).unwrap_or_default();
        text.lines().skip(1).filter_map(|row| row.split_once(',')?.0.parse().ok()).collect()
    }

    pub(crate) fn weights_file(&self, run: &str) -> PathBuf {
        self.path(run).join("checkpoints/last/model.safetensors")
    }

    pub(crate) fn have_equal_weights(&self, one: &str, other: &str) -> bool {
        let read = |run| {
            let file = self.weights_file(run);
            let shard = |rank| fs::read(file.with_file_name(format!("model-{rank}.safetensors"))).ok();
            (fs::read(&file).unwrap(), Vec::from_iter((0..).map_while(shard)))
        };
        read(one) == read(other)
    }
}

/// A process that does not outlive its test.
pub(crate) struct Running {
    child: Child,
    log: PathBuf,
}

impl Running {
    pub(crate) fn run_until(&mut self, mut is_ready: impl FnMut() -> bool) {
        poll(|| {
            if let Some(status) = self.child.try_wait().unwrap() {
                panic!("it ended early with {status}:\n{}", fs::read_to_string(&self.log).unwrap());
            }
            is_ready().then_some(())
        });
    }

    pub(crate) fn stop_with(mut self, signal: Signal) -> ExitStatus {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        poll(|| self.child.try_wait().unwrap())
    }

    /// Repeats the signal, since two that are sent at once may arrive as one.
    pub(crate) fn insist_with(mut self, signal: Signal) -> ExitStatus {
        poll(|| {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
            self.child.try_wait().unwrap()
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn poll<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "the process hangs");
        thread::sleep(Duration::from_millis(2));
    }
}

fn example(name: &str) -> PathBuf {
    if name == "fulmen" {
        return env!("CARGO_BIN_EXE_fulmen").into();
    }
    let test = env::current_exe().unwrap();
    let path = test.parent().and_then(Path::parent).unwrap().join("examples").join(name);
    assert!(path.is_file(), "{} is not built; run `cargo build -p fulmen --examples`", path.display());
    path
}

/// Lines of a small language that a model can learn in a few steps.
pub(crate) fn sentences(count: usize) -> String {
    let (who, what) = (["the cat", "a dog", "my bird"], ["sleeps", "eats", "sings", "runs"]);
    (0..count).map(|line| format!("{} {} all day\n", who[line % 3], what[line % 4])).collect()
}

pub(crate) fn idx(shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(sizes).chain(values.iter().copied()).collect()
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}

pub(crate) fn utf16(text: &str) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}

/// The value that `fit`, `validate` or `test` printed for a metric.
pub(crate) fn printed(stdout: &str, name: &str) -> f64 {
    let value = stdout.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    value.unwrap_or_else(|| panic!("no {name} in:\n{stdout}"))
}
