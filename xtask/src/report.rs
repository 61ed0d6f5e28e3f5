//! The description of the machine that starts each job's log.

use std::{env, fs, thread};

use crate::shell::Shell;

pub(crate) fn line(name: &str, value: Option<&str>) {
    println!("  {name:<12} {}", value.map_or("not found", |value| value.lines().next().unwrap_or_default()));
}

pub(crate) fn environment(shell: &Shell) {
    println!("== environment");
    let program = |name, words: &[&str]| line(name, shell.read(words).ok().as_deref());
    program("commit", &["git", "describe", "--always", "--dirty"]);
    program("system", &["uname", "-srm"]);
    line("processor", field("/proc/cpuinfo", "model name").as_deref());
    line("cores", thread::available_parallelism().ok().map(|cores| cores.to_string()).as_deref());
    line("memory", field("/proc/meminfo", "MemTotal").as_deref());
    program("gpu", &["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]);
    program("rustc", &["rustc", "--version"]);
    program("cargo", &["cargo", "--version"]);
    program("python", &["python3", "--version"]);
    line("target", Some(&env::var("CARGO_TARGET_DIR").unwrap_or_else(|_| "target".into())));
}

pub(crate) fn field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim().to_owned()))
}
