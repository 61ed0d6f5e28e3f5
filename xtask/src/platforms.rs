//! `cargo xtask platforms`: what a Linux host can check of Windows, macOS and Arm.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::ci::Tally;
use crate::setup;
use crate::shell::{self, Shell};

type Check = fn(&Cross) -> Result<()>;

/// Each check, with its target.
const CHECKS: &[(&str, &str, Check)] = &[
    ("windows", "x86_64-pc-windows-msvc", type_check),
    ("macos", "aarch64-apple-darwin", type_check),
    ("neon", "aarch64-unknown-linux-gnu", test_kernels),
    ("wine", "x86_64-pc-windows-gnu", run_under_wine),
];

/// For wine before 9, which lacks the library that std takes random numbers from.
const RANDOM_LIBRARY: &str = "LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n";

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    CHECKS.iter().map(|(name, ..)| *name)
}

/// Runs the checks named in `only`, or all.
pub(crate) fn run(shell: &Shell, only: &[String]) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "these checks cross-compile from Linux; here, see docs/platforms.md");
    let mut tally = Tally::default();
    for &(name, target, check) in CHECKS {
        if only.is_empty() || only.iter().any(|wanted| wanted == name) {
            tally.record(name, || check(&Cross { shell, target, std_source: std_source(shell, target)? }));
        }
    }
    tally.conclude(true)
}

struct Cross<'a> {
    shell: &'a Shell,
    target: &'static str,
    /// What cargo builds std from, if the toolchain has none for the target.
    std_source: Option<PathBuf>,
}

impl Cross<'_> {
    fn cargo(&self, verb: &str, rest: &[&str]) -> Command {
        let mut command = self.shell.command(&["cargo", verb, "--locked", "--target", self.target]);
        if let Some(source) = &self.std_source {
            // Cargo has no other way to take the source from outside the toolchain.
            command.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
        }
        command.args(rest);
        command
    }

    /// The variable for one of cargo's settings for this target.
    fn setting(&self, name: &str) -> String {
        format!("CARGO_TARGET_{}_{name}", self.target.to_uppercase().replace('-', "_"))
    }
}

fn std_source(shell: &Shell, target: &str) -> Result<Option<PathBuf>> {
    let folder = shell.cache.join("rust-src");
    let has_std = Path::new(&shell.read(&["rustc", "--print=target-libdir", "--target", target])?).is_dir();
    let add = || shell.run(&["timeout", "120", "rustup", "target", "add", target]).is_ok();
    // Once the source is there all targets use it, since each change between the two ways builds burn again.
    if !folder.exists() && (has_std || add()) {
        return Ok(None);
    }
    let version = shell.read(&["rustc", "--version"])?;
    let package = format!("rust-src={}", version.split(' ').nth(1).unwrap_or_default());
    let create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge"];
    let install =
        || shell::run(shell.command(&create).args(["--no-deps", &package, "--prefix"]).arg(&folder));
    setup::install_once(&folder, &package, install).with_context(|| {
        format!("there is no std for {target}; run `rustup target add {target}`, or install micromamba")
    })?;
    Ok(Some(folder.join("lib/rustlib/src/rust/library")))
}

fn type_check(cross: &Cross) -> Result<()> {
    // mimalloc's build script needs the system's C compiler, and types do not need the script.
    let without_c = format!("--config=target.{}.mimalloc.rustc-link-lib=[]", cross.target);
    // The tests of these two turn on `mlflow` for all. The loggers are still checked, as a dependency.
    let packages = ["--workspace", "--exclude=fulmen-loggers", "--exclude=fulmen-manual"];
    let mut clippy = cross.cargo("clippy", &["--profile=gpu", &without_c, "--lib", "--bins", "--examples"]);
    shell::run(clippy.args(packages).args(["--", "-Dwarnings"]))?;
    shell::run(
        &mut cross.cargo(
            "clippy",
            &["--profile=gpu", "--package=fulmen-collectives", "--tests", "--", "-Dwarnings"],
        ),
    )
}

fn test_kernels(cross: &Cross) -> Result<()> {
    setup::debian_packages(cross.shell, &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user"])?;
    let mut test = cross.cargo("test", &["--package=fulmen-kernels", "--tests", "--no-fail-fast"]);
    test.env(cross.setting("LINKER"), "aarch64-linux-gnu-gcc");
    test.env(cross.setting("RUNNER"), "qemu-aarch64 -L /usr/aarch64-linux-gnu");
    // As on Apple's processors. Without it, burn's `gemm-f16` does not compile unoptimized.
    shell::run(test.env(cross.setting("RUSTFLAGS"), "-Ctarget-feature=+fp16"))
}

fn run_under_wine(cross: &Cross) -> Result<()> {
    let (shell, runs) = (cross.shell, tempfile::tempdir()?);
    setup::debian_packages(shell, &["gcc-mingw-w64-x86-64-win32", "wine", "wine64"])?;
    let support = wine_support(cross)?;
    let under_wine = |verb, rest: &[&str]| {
        let mut command = cross.cargo(verb, &[&["--profile=gpu"], rest].concat());
        command.env(cross.setting("RUNNER"), "wine").env("WINEPATH", &support).env("WINEDEBUG", "-all");
        command.env(cross.setting("RUSTFLAGS"), format!("-Lnative={}", support.display()));
        shell::run(command.env("WINEPREFIX", shell.cache.join("wine")))
    };
    under_wine("test", &["--package=fulmen-collectives", "--tests", "--no-fail-fast"])?;
    let train = |name: &str, flags: &[&str]| {
        let run = runs.path().join(name);
        let example = ["--package=fulmen", "--example=classify", "--", "--devices=2"];
        under_wine("run", &[&example, flags, &[&format!("--run-dir=Z:{}", run.display())]].concat())?;
        anyhow::Ok(fs::read(run.join("checkpoints/last/model.safetensors"))?)
    };
    let unbroken = train("unbroken", &["--strategy=ddp_spawn", "--max-steps=6"])?;
    let stopped = train("resumed", &["--strategy=ddp", "--max-steps=3"])?;
    let resumed = train("resumed", &["--strategy=ddp", "--max-steps=6", "--resume=auto"])?;
    ensure!(
        stopped != unbroken && resumed == unbroken,
        "a resumed run must end with an unbroken one's weights"
    );
    Ok(())
}

/// A folder with the files that linking and running would otherwise miss.
fn wine_support(cross: &Cross) -> Result<PathBuf> {
    let (shell, folder) = (cross.shell, cross.shell.cache.join("wine-support"));
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("random.def"), RANDOM_LIBRARY)?;
    let link = ["x86_64-w64-mingw32-gcc", "-shared", "-nostdlib", "-Wl,--entry=0", "random.def"];
    shell::run(shell.command(&link).arg("-obcryptprimitives.dll").current_dir(&folder))?;
    // `-Zbuild-std` leaves out std's start-up objects.
    for (source, name) in cross.std_source.iter().flat_map(|source| [(source, "rsbegin"), (source, "rsend")])
    {
        let mut rustc = shell.command(&["rustc", "--emit=obj", "--target", cross.target, "--out-dir"]);
        shell::run(
            rustc.arg(&folder).arg(source.join(format!("rtstartup/{name}.rs"))).env("RUSTC_BOOTSTRAP", "1"),
        )?;
    }
    Ok(folder)
}
