//! `cargo xtask gpu`. It fills one folder with all that a GPU host needs, and then runs that or packs it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Shell};
use crate::{programs, report};

pub(crate) const WITH_LLVM: &str = "scripts/with-system-llvm.sh";

const FOLDER: &str = "fulmen-gpu";
const MIB: f64 = (1 << 20) as f64;
const MOST_MIB: f64 = 60.0;

#[rustfmt::skip]
const BUILD: &[&str] = &[
    WITH_LLVM, "cargo", "build", "--workspace", "--locked", "--features=cuda", "--profile=cuda",
    "--test=cuda", "--example=classify", "--example=transformer",
];
/// Each program's place in the folder. The tests look for the examples where cargo would put them.
const PROGRAMS: [(&str, &str); 3] =
    [("classify", "examples/classify"), ("transformer", "examples/transformer"), ("cuda", "tests/cuda")];
const FILES: &[(&str, &str)] = &[
    ("scripts/gpu/run", "run"),
    ("scripts/gpu/compare", "compare"),
    ("benches/peers/lightning_peer.py", "lightning_peer.py"),
    ("crates/fulmen/tests/conformance/cases/trajectory.jsonl", "tests/trajectory.jsonl"),
];

pub(crate) fn run(shell: &Shell, bundle: bool) -> Result<()> {
    report::environment(shell);
    ensure!(!bundle || shell.succeeds(&["xz", "--version"]), "--bundle needs `xz`; install xz-utils");
    let built = programs::build(shell, BUILD, PROGRAMS.map(|(name, _)| name))?;
    let target = shell.root.join("target");
    let folder = target.join(FOLDER);
    fill(shell, &built, &folder)?;
    if bundle { pack(shell, &target) } else { shell::run(shell.command(&["bash"]).arg(folder.join("run"))) }
}

fn fill(shell: &Shell, built: &[PathBuf], folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("cannot clear {}", folder.display()))?;
    }
    let copy = |from: &Path, to: &str| {
        let to = folder.join(to);
        let copied = fs::create_dir_all(to.parent().unwrap_or(folder)).and_then(|()| fs::copy(from, &to));
        copied.map(drop).with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
    };
    built.iter().zip(PROGRAMS).try_for_each(|(from, (_, to))| copy(from, to))?;
    FILES.iter().try_for_each(|(from, to)| copy(&shell.root.join(from), to))
}

fn pack(shell: &Shell, target: &Path) -> Result<()> {
    let archive = target.join(format!("{FOLDER}.tar.xz"));
    // The programs are mostly the same code, so one stream with a window longer than a program holds it once.
    let xz = "--use-compress-program=xz --threads=1 --lzma2=preset=6,dict=256MiB";
    shell::run(
        shell.command(&["tar", "--create", xz, "--file"]).arg(&archive).arg(FOLDER).current_dir(target),
    )?;
    let size = check_size(fs::metadata(&archive)?.len()).with_context(|| archive.display().to_string())?;
    println!("{} has {size:.1} MiB. On the GPU host:", archive.display());
    println!("  tar xf {FOLDER}.tar.xz && {FOLDER}/run");
    Ok(())
}

fn check_size(bytes: u64) -> Result<f64> {
    let size = bytes as f64 / MIB;
    ensure!(size < MOST_MIB, "it has {size:.1} MiB, and must stay under {MOST_MIB}; pack fewer programs");
    Ok(size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_at_the_limit_fails() {
        assert_eq!(check_size(59 << 20).unwrap(), 59.0);
        assert!(check_size(60 << 20).unwrap_err().to_string().contains("60.0 MiB"));
    }
}
