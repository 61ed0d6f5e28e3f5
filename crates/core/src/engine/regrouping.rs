//! Repeats the work on a batch when a rank is lost, with the batch cut anew for the survivors.

use super::Engine;
use crate::data::{Feed, LocalBatch, Share};
use crate::error::Result;

impl Engine {
    pub(crate) fn share(&self) -> Share {
        Share { generation: self.mesh.generation(), rank: self.mesh.rank(), processes: self.mesh.size() }
    }
}

/// Runs `work` until it completes on all ranks. It must change no state before its last collective.
pub(crate) fn with_batch<S, T>(
    state: &mut S,
    parts: for<'s> fn(&'s mut S) -> (&'s Engine, &'s mut Feed),
    batch: &mut LocalBatch,
    mut work: impl FnMut(&mut S, &mut LocalBatch) -> Result<T>,
) -> Result<T> {
    if !parts(state).0.mesh.is_elastic() {
        return work(state, batch);
    }
    loop {
        let (engine, feed) = parts(state);
        if feed.is_stale(engine.share()) && engine.has_gathered() && !engine.options.sync_batchnorm {
            engine.mesh.warn(format_args!(
                "with another number of ranks, `step.gather` spans other items of each batch"
            ));
        }
        feed.recut(batch, engine.share())?;
        match engine.mesh.clone().repeatable(|| work(state, batch))? {
            Some(result) => return Ok(result),
            None => parts(state).0.free_failed_pass(),
        }
    }
}
