//! Shared libraries that stand in for NVIDIA's.

use std::path::PathBuf;
use std::process::Command;

use crate::process::Scratch;

pub(crate) const DRIVER: &str = include_str!("../../../accelerators/cuda/tests/mock_driver.c");

/// Compiles the C `source` to the scratch folder's file of this `name`.
pub(crate) fn library(scratch: &Scratch, name: &str, source: &str) -> PathBuf {
    let (source, library) = (scratch.write(&format!("{name}.c"), source), scratch.path(name));
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .status()
            .unwrap()
            .success()
    );
    library
}
