//! NVIDIA's libraries, as pip installs them.
#![allow(unsafe_code)]

use std::error::Error;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use libloading::Library;

/// The folders in which `python3` finds packages. There are none without that program.
pub fn python_paths() -> &'static [PathBuf] {
    static PATHS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
        let mut python = Command::new("python3");
        let output =
            python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null()).output();
        let lines =
            String::from_utf8_lossy(&output.map(|output| output.stdout).unwrap_or_default()).into_owned();
        // The first is the current folder, whose files nobody has vouched for.
        lines.lines().map(PathBuf::from).filter(|path| path.is_absolute()).collect()
    });
    &PATHS
}

/// Loads a library for good, so that whoever asks for it by `name` later gets it. It comes from a wheel in one of the
/// `folders` of packages, or else from the system.
pub fn load_library(name: &str, folders: &[PathBuf]) -> Result<(), String> {
    let wheels =
        folders.iter().filter_map(|folder| folder.join("nvidia").read_dir().ok()).flatten().flatten();
    let in_wheel = wheels.map(|wheel| wheel.path().join("lib").join(name)).find(|path| path.is_file());
    // SAFETY: NVIDIA's initializers are sound to run.
    let library = unsafe { Library::new(in_wheel.unwrap_or_else(|| name.into())) };
    library.map(std::mem::forget).map_err(|error| error.source().unwrap_or(&error).to_string())
}
