//! Runs a process as if on another file system. `odd_file_system.c` lists the limits.

use std::path::{Path, PathBuf};
use std::process::Command;

pub(crate) const LIMITS: [&str; 4] = ["noexch", "nolink", "nolock", "nodirsync"];

/// Builds the preload library into `folder`, with the compiler that links Rust.
pub(crate) fn build_library(folder: &Path) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/trainer/support/odd_file_system.c");
    let library = folder.join("odd_file_system.so");
    let mut command = Command::new("cc");
    assert!(
        command
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .arg("-ldl")
            .status()
            .unwrap()
            .success()
    );
    library
}

/// The words to put in front of a command.
pub(crate) fn wrapper(library: &Path, limits: &str, fatal_rename: Option<u64>) -> Vec<String> {
    let words = ["env".to_owned(), format!("LD_PRELOAD={}", library.display()), format!("FS={limits}")];
    words.into_iter().chain(fatal_rename.map(|number| format!("KILL_AT={number}"))).collect()
}
