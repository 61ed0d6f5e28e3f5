//! Compiles a run's programs for a TPU that this machine need not have, and prints the memory that each takes.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use fulmen_tpu::libtpu;
use fulmen_xla::{Plugin, Topology};

const USAGE: &str = "give a folder that a run with FULMEN_XLA_DUMP has filled, and topologies such as v5e:2x2
usage: fulmen-tpu-check FOLDER TOPOLOGY...";

/// Without these, libtpu asks a cloud's metadata server which TPU it is on.
const OFFLINE: [&str; 5] = [
    "TPU_SKIP_MDS_QUERY=1",
    "TPU_ACCELERATOR_TYPE=v5litepod-4",
    "TPU_WORKER_HOSTNAMES=localhost",
    "TPU_WORKER_ID=0",
    "TPU_LOG_DIR=disabled",
];

/// Gives the child that loads libtpu its parent's network namespace, so it can check that it is in another.
const OUTER_NETWORK: &str = "FULMEN_OUTER_NETWORK";

fn main() -> ExitCode {
    check().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn check() -> Result<ExitCode> {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [folder, topologies @ ..] = &arguments[..] else { bail!(USAGE) };
    ensure!(!topologies.is_empty(), USAGE);
    let (programs, libtpu) = (programs_in(folder.as_ref())?, libtpu()?);
    let network = fs::read_link("/proc/self/ns/net").context("it needs Linux's network namespaces")?;
    if env::var_os(OUTER_NETWORK).is_none_or(|outer| outer == network) {
        return run_again_offline(&network);
    }
    let plugin = Plugin::load(&libtpu)?;
    for name in topologies.iter().map(|name| name.to_string_lossy()) {
        let topology = Topology::named(plugin, &name);
        report(
            &name,
            &topology.with_context(|| format!("libtpu knows no `{name}`; give one like v5e:2x2"))?,
            &programs,
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

fn programs_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "mlir"));
    files.sort();
    ensure!(!files.is_empty(), "{} has no .mlir file; {USAGE}", folder.display());
    Ok(files)
}

/// Runs this program again in a new network namespace, where libtpu can reach nothing.
fn run_again_offline(network: &Path) -> Result<ExitCode> {
    let is_allowed = Command::new("unshare")
        .args(["-n", "true"])
        .output()
        .context("cannot start `unshare`")?
        .status
        .success();
    let mut command = Command::new("unshare");
    command.args((!is_allowed).then_some("--map-root-user")).args(["-n", "env"]).args(OFFLINE);
    let status =
        command.arg(env::current_exe()?).args(env::args_os().skip(1)).env(OUTER_NETWORK, network).status()?;
    ensure!(status.code().is_some(), "libtpu ended with {status}");
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn report(name: &str, topology: &Topology, programs: &[PathBuf]) -> Result<()> {
    let mib = |bytes: u64| bytes as f64 / f64::from(1 << 20);
    println!(
        "{name:<12} {:>9} {:>9} {:>12} {:>9} {:>10}",
        "inputs", "outputs", "temporaries", "code", "total MiB"
    );
    let mut most = 0;
    for path in programs {
        let compile = || topology.compile(&fs::read_to_string(path)?);
        let needs = compile().with_context(|| format!("{} does not compile for {name}", path.display()))?;
        let [inputs, outputs, temporaries, code, total] =
            [needs.inputs, needs.outputs, needs.temporaries, needs.code, needs.total()].map(mib);
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        println!("{file:<12} {inputs:>9.1} {outputs:>9.1} {temporaries:>12.1} {code:>9.1} {total:>10.1}");
        most = most.max(needs.total());
    }
    println!(
        "{} programs compile for {name}; the largest takes {:.1} MiB of a core\n",
        programs.len(),
        mib(most)
    );
    Ok(())
}
