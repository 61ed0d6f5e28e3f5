//! Checkpoints that say who keeps them, so that no checkpoint has to list the others.

use serde::{Deserialize, Serialize};

use crate::Context;
use crate::checkpoint::Store;
use crate::error::Result;
use crate::metrics::Monitor;

/// Why a checkpoint is kept under one of its names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Label {
    /// The key of the callback that ranks it among others. A best checkpoint has none.
    pub owner: Option<String>,
    /// The epoch of its step.
    pub epoch: u64,
    /// Its score, and in what. The checkpoint then holds the weights that earned it.
    pub score: Option<(Monitor, f64)>,
}

/// Labels the checkpoint `name`, which this step saves.
pub fn label_checkpoint(ctx: &mut Context, name: &str, label: Label) {
    ctx.requests.labels.insert(name.to_owned(), label);
}

/// The name, the step and the label of each labelled checkpoint on disk. A collective.
pub fn labelled_checkpoints(ctx: &Context) -> Result<Vec<(String, u64, Label)>> {
    let dir = ctx.run_dir().filter(|_| ctx.is_global_zero());
    ctx.broadcast(dir.map(|dir| Store::of_run(dir).labels()).unwrap_or_default())
}

/// The key of the callback whose hook is running.
pub fn callback_key(ctx: &Context) -> &str {
    ctx.calling.key()
}
