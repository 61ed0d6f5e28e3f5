use std::collections::BTreeMap;
use std::net::TcpListener;
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;
use std::{fs, thread};

use fulmen_core::logger::{Logger, RunInfo, Stamp};
use serde_json::Value;

pub(crate) const AWKWARD_NAMES: &[&str] = &[
    "a,b",
    "say \"hi\"",
    "two\nlines",
    "two\\nlines",
    "cr\r",
    "=1+1",
    "'=1+1",
    "+x",
    "-x",
    "@x",
    "\tx",
    " x",
    "x ",
    "x",
    "a;=1",
    "step",
    "epoch",
    "'step",
    "",
    "'",
    "007",
    "损失",
    "../up",
    "a//b",
    "<&>\0",
];

pub(crate) fn open<L: Logger>(mut logger: L, dir: &Path) -> L {
    logger.open(&RunInfo::new(dir)).unwrap();
    logger
}

pub(crate) fn resume<L: Logger>(logger: L, dir: &Path, step: u64) -> L {
    let mut logger = open(logger, dir);
    logger.rewind(step).unwrap();
    logger
}

pub(crate) fn at(step: u64) -> Stamp {
    Stamp::new(step, step / 10)
}

pub(crate) fn log(logger: &mut impl Logger, step: u64, values: &[(&str, f64)]) {
    let values: Vec<_> = values.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
    logger.log_scalars(at(step), &values).unwrap();
}

/// Logs `loss` as each step's number plus `offset`.
pub(crate) fn train(logger: &mut impl Logger, steps: RangeInclusive<u64>, offset: f64) {
    steps.for_each(|step| log(logger, step, &[("loss", step as f64 + offset)]));
}

/// Each awkward name, with its position as its value.
pub(crate) fn awkward_values() -> Vec<(&'static str, f64)> {
    AWKWARD_NAMES.iter().copied().zip((0..).map(f64::from)).collect()
}

pub(crate) fn hyperparameters(values: Value) -> BTreeMap<String, Value> {
    serde_json::from_value(values).unwrap()
}

pub(crate) fn read(dir: &Path, name: &str) -> String {
    fs::read_to_string(dir.join(name)).unwrap()
}

/// Polls, and gives up only after far longer than anything here needs.
pub(crate) fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let found = (0..9000).find_map(|_| {
        thread::sleep(Duration::from_millis(20));
        attempt()
    });
    found.unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

pub(crate) fn listener() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let uri = format!("http://{}", listener.local_addr().unwrap());
    (listener, uri)
}

/// A Python server on loopback, which ends with the test.
pub(crate) struct Server {
    child: Child,
    pub(crate) uri: String,
}

impl Server {
    pub(crate) fn start(command: &mut Command, health: &str) -> Self {
        let (listener, uri) = listener();
        command.args(["--host", "127.0.0.1", "--port", &listener.local_addr().unwrap().port().to_string()]);
        drop(listener);
        let mut server = Self { child: command.spawn().expect("python3 is on PATH"), uri };
        eventually("the server", || {
            assert_eq!(server.child.try_wait().unwrap(), None, "the server ended");
            server.bytes(health)
        });
        server
    }

    pub(crate) fn bytes(&self, path: &str) -> Option<Vec<u8>> {
        ureq::get(format!("{}{path}", self.uri)).call().ok()?.body_mut().read_to_vec().ok()
    }

    /// `Null` if the request fails.
    pub(crate) fn json(&self, path: &str) -> Value {
        self.bytes(path).map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // SIGTERM lets it end its own children.
        _ = Command::new("sh").args(["-c", &format!("kill {}", self.child.id())]).status();
        _ = self.child.wait();
    }
}

/// The mode, size and pixels of a PNG, as Pillow decodes it. TensorBoard and MLflow both bring Pillow.
pub(crate) fn decode_png(bytes: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let script =
        "import sys, PIL.Image as I; i = I.open(sys.argv[1]); print(i.mode, i.size, list(i.tobytes()))";
    let output = Command::new("python3").args(["-c", script]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}
