//! `cargo xtask gpu`. It fills one folder with all that a GPU host needs, and then runs that or packs it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::optional::{BUILD_LAZY, BUILD_WGPU};
use crate::shell::{self, Shell};
use crate::{gpu_check, programs, report, setup};

pub(crate) const WITH_LLVM: &str = "scripts/with-system-llvm.sh";

const FOLDER: &str = "fulmen-gpu";
const MIB: f64 = (1 << 20) as f64;
const MOST_MIB: f64 = 60.0;

/// A cargo command, and the place in the folder of each program that it builds. Each further program of a build adds
/// about 7 MiB to the bundle.
struct Build(&'static [&'static [&'static str]], &'static [(&'static str, &'static str)]);

const BUILD: &[&str] = &["cargo", "build", "--workspace", "--locked"];

const CUDA: Build = Build(&[&[WITH_LLVM], BUILD, CUDA_PROGRAMS], CUDA_PLACES);
const CUDA_PROGRAMS: &[&str] = &["--features=cuda", "--profile=cuda", "--test=cuda", "--bin=step"];
const CUDA_PLACES: &[(&str, &str)] = &[("cuda", "cuda/tests/all"), ("step", "cuda/step")];
/// Folding identical functions saves 2 MiB of the bundle. It needs LLD, which rustup uses on this target.
const FOLD_FUNCTIONS: &str =
    r#"--config=target.x86_64-unknown-linux-gnu.rustflags=["-Clink-arg=-Wl,--icf=all"]"#;
const SMALLER_CUDA: Build = Build(&[&[WITH_LLVM], BUILD, CUDA_PROGRAMS, &[FOLD_FUNCTIONS]], CUDA_PLACES);
/// It is built apart, since `cuda` would turn on burn's fusion for it too.
const XLA: Build =
    Build(&[BUILD, &["--features=tpu,ipu", "--release", "--test=lazy", "--bin=step"]], XLA_PLACES);
const XLA_PLACES: &[(&str, &str)] = &[("lazy", "xla/tests/all"), ("step", "xla/step")];

/// It shares the unoptimized builds of `ci`.
const REHEARSAL: [Build; 2] = [
    Build(
        &[BUILD_WGPU, &["--test=wgpu", "--bin=step"]],
        &[("wgpu", "wgpu/tests/all"), ("step", "wgpu/step")],
    ),
    Build(&[BUILD_LAZY, &["--test=lazy", "--bin=step"]], XLA_PLACES),
];

const FILES: &[(&str, &str)] = &[
    ("scripts/gpu/run.py", "run"),
    ("scripts/gpu/checks.py", "checks.py"),
    ("scripts/gpu/host.py", "host.py"),
    ("scripts/gpu/speed.py", "speed.py"),
    ("benches/peers/lightning_peer.py", "lightning_peer.py"),
    ("benches/peers/step_peer.py", "step_peer.py"),
    ("crates/fulmen/tests/conformance/cases/trajectory.jsonl", "trajectory.jsonl"),
];

pub(crate) fn run(shell: &Shell) -> Result<()> {
    // It is to find the user's own PyTorch and plugin, which are for the GPU, and not those of `setup`.
    let mut script = Command::new(fill(shell, &[CUDA, XLA])?.join("run"));
    if !shell.succeeds(&["nvidia-smi"]) {
        setup::python(shell)?;
        script.env("PYTHONPATH", setup::wheels(shell, gpu_check::WHEELS)?);
    }
    shell::run(&mut script)
}

pub(crate) fn rehearse(shell: &Shell) -> Result<()> {
    let lightning = setup::wheels(shell, "lightning")?;
    let script = fill(shell, &REHEARSAL)?.join("run");
    shell::run(shell.command(&[&script.to_string_lossy()]).env("PYTHONPATH", lightning))
}

pub(crate) fn bundle(shell: &Shell) -> Result<()> {
    ensure!(shell.succeeds(&["xz", "--version"]), "--bundle needs `xz`; install xz-utils");
    let folder = fill(shell, &[SMALLER_CUDA, XLA])?;
    shell::run(shell.command(&["strip", "xla/tests/all", "xla/step"]).current_dir(folder))?;
    pack(shell, &shell.root.join("target"))
}

fn fill(shell: &Shell, builds: &[Build]) -> Result<PathBuf> {
    report::environment(shell);
    let folder = shell.root.join("target").join(FOLDER);
    if folder.exists() {
        fs::remove_dir_all(&folder).with_context(|| format!("cannot clear {}", folder.display()))?;
    }
    let copy = |from: &Path, to: &str| {
        let to = folder.join(to);
        let copied = fs::create_dir_all(to.parent().unwrap_or(&folder)).and_then(|()| fs::copy(from, &to));
        copied.map(drop).with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
    };
    for Build(words, places) in builds {
        let built = programs::Built::by(shell, &words.concat())?;
        places.iter().try_for_each(|(name, to)| copy(&built.program(name)?, to))?;
    }
    FILES.iter().try_for_each(|(from, to)| copy(&shell.root.join(from), to))?;
    Ok(folder)
}

fn pack(shell: &Shell, target: &Path) -> Result<()> {
    let archive = target.join(format!("{FOLDER}.tar.xz"));
    // A build's programs are mostly the same code, so one stream with a window longer than a program holds it once.
    let xz = "--use-compress-program=xz --threads=1 --lzma2=preset=6,dict=256MiB,nice=273,pb=0";
    shell::run(
        shell
            .command(&["tar", "--create", "--sort=name", xz, "--file"])
            .arg(&archive)
            .arg(FOLDER)
            .current_dir(target),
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
