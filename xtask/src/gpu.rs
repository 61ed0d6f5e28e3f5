//! `cargo xtask gpu`.

use anyhow::Result;

use crate::report;
use crate::shell::Shell;

pub(crate) const WITH_LLVM: &str = "scripts/with-system-llvm.sh";

/// Runs the tests of a build with CUDA, and those that need a GPU if there is one.
pub(crate) fn run(shell: &Shell) -> Result<()> {
    report::environment(shell);
    let cargo = |verb, rest: &[&str]| {
        let common =
            [WITH_LLVM, "cargo", verb, "--workspace", "--locked", "--features=cuda", "--profile=gpu"];
        shell.run(&[&common, rest].concat())
    };
    cargo("build", &["--example=classify"])?;
    if shell.succeeds(&["nvidia-smi", "--list-gpus"]) {
        return cargo("test", &["--test=cuda", "--", "--include-ignored", "--test-threads=1"]);
    }
    cargo("test", &["--test=cuda"])?;
    println!("skipped: the tests that need an NVIDIA GPU");
    Ok(())
}
