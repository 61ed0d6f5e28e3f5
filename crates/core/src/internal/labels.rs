//! Each kept checkpoint records its callback and its score, so that no checkpoint has to list the others.

use crate::Context;
use crate::checkpoint::{listing, storage_of};
use crate::error::Result;
use crate::requests::Label;

/// Labels the checkpoint `name`, which this step saves.
pub fn label_checkpoint(ctx: &mut Context, name: &str, label: Label) {
    ctx.requests.labels.insert(name.to_owned(), label);
}

/// The name, the step and the label of each labelled checkpoint on disk. A collective.
pub fn labelled_checkpoints(ctx: &Context) -> Result<Vec<(String, u64, Label)>> {
    let read = |run| {
        let storage = storage_of(run)?;
        let labels = listing::labels(storage.as_ref());
        storage.require_no_outage().map(|()| labels)
    };
    ctx.broadcast(
        ctx.run_address().filter(|_| ctx.is_global_zero()).map(read).transpose()?.unwrap_or_default(),
    )
}

/// The key of the callback whose hook is running.
pub fn callback_key(ctx: &Context) -> &str {
    ctx.current_hook.key()
}

/// Whether `on_save_checkpoint` is asked for the state that a joining rank starts from, which reads no run folder.
pub fn is_admitting(ctx: &Context) -> bool {
    ctx.is_admitting
}
