//! Each kept checkpoint records its callback and its score, so that no checkpoint has to list the others.

use crate::Context;
use crate::checkpoint::{LocalStorage, listing};
use crate::error::Result;
use crate::requests::Label;

/// Labels the checkpoint `name`, which this step saves.
pub fn label_checkpoint(ctx: &mut Context, name: &str, label: Label) {
    ctx.requests.labels.insert(name.to_owned(), label);
}

/// The name, the step and the label of each labelled checkpoint on disk. A collective.
pub fn labelled_checkpoints(ctx: &Context) -> Result<Vec<(String, u64, Label)>> {
    let dir = ctx.run_dir().filter(|_| ctx.is_global_zero());
    ctx.broadcast(dir.map(|dir| listing::labels(&LocalStorage::of_run(dir))).unwrap_or_default())
}

/// The key of the callback whose hook is running.
pub fn callback_key(ctx: &Context) -> &str {
    ctx.current_hook.key()
}
