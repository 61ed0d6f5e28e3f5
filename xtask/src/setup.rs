//! `cargo xtask setup`. Each part does nothing when its tools are there.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::shell::{self, Shell};

const DEBIAN: &[&str] = &[
    "curl",
    "g++",
    "iproute2",
    "libclang-dev",
    "libgloo-dev",
    "libopenmpi-dev",
    "libvulkan1",
    "mesa-vulkan-drivers",
    "openmpi-bin",
    "tmux",
];
/// With the system's LLVM, a build with CUDA need not download burn's.
const LLVM: &[&str] = &["libpolly-22-dev", "libzstd-dev", "llvm-22-dev"];
const NEXTEST: &str = "cargo-nextest@0.9.143";
const REQUIREMENTS: &str = ".ci/requirements.txt";
/// PyPI's PyTorch brings gigabytes of CUDA, and its actionlint downloads a binary as it installs.
const CONDA_FORGE: &[&str] =
    &["python=3.12", "pip", "pytorch-cpu=2.13.0", "actionlint=1.7.12", "seaweedfs=4.18"];
const WITHOUT_CONDA_FORGE: &[&str] = &["torch==2.13.0"];

pub(crate) fn run(shell: &Shell) -> Result<()> {
    debian_packages(shell, DEBIAN)?;
    if let Err(error) = debian_packages(shell, LLVM) {
        println!("{error}, so a build with CUDA will download burn's own LLVM");
    }
    nextest(shell)?;
    python(shell)?;
    if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        pjrt(shell)?;
    }
    println!("The Python environment is {}", shell.python.display());
    Ok(())
}

pub(crate) fn debian_packages(shell: &Shell, packages: &[&str]) -> Result<()> {
    if !shell.succeeds(&["apt-get", "--version"]) {
        println!("There is no apt-get, so install your system's own {}", packages.join(", "));
        return Ok(());
    }
    let is_installed = |package: &str| {
        let status = shell.read(&["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]);
        status.is_ok_and(|status| status == "installed")
    };
    let missing: Vec<_> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let sudo: &[_] = if shell.read(&["id", "-u"])? == "0" { &[] } else { &["sudo"] };
    let apt = [sudo, &["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet", "--yes"]].concat();
    let install = [&apt[..], &["install", "--no-install-recommends"], &missing].concat();
    let installed = shell.run(&[&apt[..], &["update"]].concat()).and_then(|()| shell.run(&install));
    installed.with_context(|| format!("cannot install {}, which takes root or sudo", missing.join(", ")))
}

fn nextest(shell: &Shell) -> Result<()> {
    if shell.succeeds(&["cargo", "nextest", "--version"]) {
        return Ok(());
    }
    shell::run(shell.command(&["cargo", "install", "--locked", NEXTEST, "--root"]).arg(&shell.cargo_tools))
}

pub(crate) fn python(shell: &Shell) -> Result<()> {
    let has_micromamba = shell.succeeds(&["micromamba", "--version"]);
    if !has_micromamba {
        println!(
            "There is no micromamba, so PyTorch comes from PyPI, and actionlint and SeaweedFS are yours to install"
        );
    }
    let base = if has_micromamba { CONDA_FORGE } else { WITHOUT_CONDA_FORGE };
    let requirements = fs::read_to_string(shell.root.join(REQUIREMENTS)).context(REQUIREMENTS)?;
    let python = shell.python.join("bin/python3");
    let python = python.to_str().context("the cache folder's path is not UTF-8; set XDG_CACHE_HOME")?;
    install_once(&shell.python, &(base.join("\n") + "\n" + &requirements), || {
        let mut pip =
            shell.command(&[python, "-m", "pip", "install", "--quiet", "--requirement", REQUIREMENTS]);
        if has_micromamba {
            let create =
                ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge"];
            shell::run(shell.command(&create).args(base).arg("--prefix").arg(&shell.python))?;
        } else {
            shell::run(shell.command(&["python3", "-m", "venv"]).arg(&shell.python))?;
            pip.args(base);
        }
        shell::run(pip.env("PIP_ROOT_USER_ACTION", "ignore"))
    })
}

/// XLA's CPU plugin. pip checks it against the hash in its list.
pub(crate) fn pjrt(shell: &Shell) -> Result<()> {
    wheels(shell, "pjrt").map(drop)
}

/// Unpacks the wheels that `.ci/NAME.txt` lists into a folder of their own, where Python does not see them.
pub(crate) fn wheels(shell: &Shell, name: &str) -> Result<PathBuf> {
    let (list, folder) = (format!(".ci/{name}.txt"), shell.cache.join(name));
    install_once(
        &folder,
        &fs::read_to_string(shell.root.join(&list)).with_context(|| list.clone())?,
        || {
            let pip = [
                "python3",
                "-m",
                "pip",
                "install",
                "--quiet",
                "--no-deps",
                "--requirement",
                &list,
                "--target",
            ];
            shell::run(shell.command(&pip).arg(&folder).env("PIP_ROOT_USER_ACTION", "ignore"))
        },
    )?;
    Ok(folder)
}

/// Fills `folder` anew, unless it holds what is `wanted` already.
pub(crate) fn install_once(folder: &Path, wanted: &str, install: impl FnOnce() -> Result<()>) -> Result<()> {
    // It is written last, so an interrupted installation starts again.
    let receipt = folder.join("installed.txt");
    if fs::read_to_string(&receipt).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("cannot clear {}", folder.display()))?;
    }
    install()?;
    fs::write(&receipt, wanted).with_context(|| format!("cannot write {}", receipt.display()))
}
