//! `cargo xtask bench --vs-jax`: unchanged burn models on XLA's CPU plugin, against JAX.

use anyhow::{Result, ensure};

use super::Arguments;
use super::harness::{Harness, Ratio, Timing};
use crate::setup;
use crate::shell::Shell;

const WORKLOADS: [&str; 2] = ["cnn", "gpt"];
/// JAX's own XLA is newer than the plugin, and has a faster library for products. The second peer runs without it.
const PEERS: [(&str, &[&str]); 2] = [("JAX", &[]), ("JAX without YNNPACK", &["--no-ynnpack"])];

pub(super) fn run(shell: &Shell, arguments: &Arguments) -> Result<()> {
    for name in &arguments.only {
        ensure!(WORKLOADS.contains(&name.as_str()), "there is no `{name}` in JAX; choose from {WORKLOADS:?}");
    }
    setup::pjrt(shell)?;
    let harness = Harness::new(shell, arguments, &["--features=fulmen/tpu"])?;
    println!(
        "\n| Workload | Peer | Fulmen on `xla`, ms | Peer, ms | Fulmen's time over the peer's | Last losses |"
    );
    println!("|---|---|---|---|---|---|");
    for &workload in harness.workloads.iter().filter(|workload| WORKLOADS.contains(&workload.name)) {
        let (mut ours, mut theirs) = (Vec::new(), PEERS.map(|_| Vec::new()));
        for _ in 0..arguments.rounds {
            ours.push(harness.ours(workload, &["--accelerator=xla", "--layers=stock"])?);
            for ((_, flags), rounds) in PEERS.iter().zip(&mut theirs) {
                rounds.push(harness.peer("jax_peer.py", workload, flags)?);
            }
        }
        for ((peer, _), theirs) in PEERS.iter().zip(&theirs) {
            let (ratio, ours, theirs) =
                (Ratio::of(&ours, theirs), Timing::median(&ours), Timing::median(theirs));
            println!(
                "| {} | {peer} | {:.1} | {:.1} | {ratio} | {:.2}, {:.2} |",
                workload.name, ours.ms_per_step, theirs.ms_per_step, ours.last_loss, theirs.last_loss
            );
        }
    }
    Ok(())
}
