//! `cargo xtask bench --vs-jax`: unchanged burn models on XLA's CPU plugin, against JAX.

use anyhow::{Result, ensure};

use super::Arguments;
use super::rig::{Ratio, Rig, Timing};
use crate::setup;
use crate::shell::Shell;

const WORKLOADS: [&str; 2] = ["cnn", "gpt"];

pub(super) fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    for name in &arguments.only {
        ensure!(WORKLOADS.contains(&name.as_str()), "there is no `{name}` in JAX; choose from {WORKLOADS:?}");
    }
    setup::pjrt(shell)?;
    let rig = Rig::new(shell, arguments, &["--features=fulmen/tpu"])?;
    println!(
        "\n| Workload | Fulmen on `xla`, ms | JAX, ms | Fulmen's time over JAX's | Last losses |\n|---|---|---|---|---|"
    );
    for &workload in rig.workloads.iter().filter(|workload| WORKLOADS.contains(&workload.name)) {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..arguments.rounds {
            ours.push(rig.ours(workload, &["--accelerator=xla", "--layers=stock"])?);
            theirs.push(rig.peer("jax_peer.py", workload, &[])?);
        }
        let (ratio, ours, theirs) =
            (Ratio::of(&ours, &theirs), Timing::median(&ours), Timing::median(&theirs));
        println!(
            "| {} | {:.1} | {:.1} | {ratio} | {:.2}, {:.2} |",
            workload.name, ours.ms_per_step, theirs.ms_per_step, ours.last_loss, theirs.last_loss
        );
    }
    Ok(())
}
