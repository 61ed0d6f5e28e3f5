//! Jobs of several real processes. A test that starts one is run again, whole, by each of its ranks.

mod arithmetic;
mod fsdp;
mod gather;
mod later_runs;
mod lifecycle;
mod overlap;
mod sharded;
mod topology_changes;

use std::path::Path;

use fulmen::TrainerBuilder;
use fulmen::prelude::*;

use crate::support::process::{part, run_part};
use crate::support::quiet;

fn two_ranks() -> TrainerBuilder {
    quiet().strategy("ddp").devices(2)
}

/// Runs `body` in a job of its own, whose ranks all get the same folder.
pub(crate) fn in_shared_folder(body: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let Some((_, dir)) = part() else {
        run_part("job", tempfile::tempdir()?.path()).assert_success();
        return Ok(());
    };
    body(&dir)
}

/// Runs each of `count` cases in a job of its own.
fn each_in_a_job(count: usize, case: impl FnOnce(usize, &Path) -> Result<()>) -> Result<()> {
    if let Some((index, dir)) = part() {
        return case(index.parse()?, &dir);
    }
    for index in 0..count {
        run_part(&index.to_string(), tempfile::tempdir()?.path()).assert_success();
    }
    Ok(())
}
