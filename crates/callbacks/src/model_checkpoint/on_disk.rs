//! Finds the checkpoints that a callback already has when a run starts or resumes.

use anyhow::Result;
use fulmen_core::Context;
use fulmen_core::checkpoint::Checkpoint;
use fulmen_core::internal::{Label, callback_key, labelled_checkpoints};
use fulmen_core::metrics::Monitor;

use super::shelf::Shelf;
use super::{DEFAULT_METRIC, KeptCheckpoint, ModelCheckpoint};

impl ModelCheckpoint {
    /// Learns from the run folder what it holds. The saved state may be older than that, or another folder's.
    pub(super) fn take_stock(&mut self, ctx: &Context) -> Result<()> {
        let (on_disk, remembered) = (labelled_checkpoints(ctx)?, std::mem::take(&mut self.shelf));
        let monitor = self.monitor.clone().unwrap_or_else(|| Monitor::min(DEFAULT_METRIC));
        for (name, step, Label { owner, epoch, score }) in on_disk {
            let is_own_score = score.as_ref().is_some_and(|(scored_in, _)| *scored_in == monitor);
            let kept = KeptCheckpoint { name, epoch, step, score: score.map(|(_, score)| score) };
            match owner {
                Some(owner) if owner == callback_key(ctx) => self.shelf.insert(kept),
                Some(_) => _ = self.names.taken.insert(kept.name),
                None if is_own_score && self.names.best.as_ref() == Some(&kept.name) => {
                    self.shelf.best = Some(kept)
                }
                None => {}
            }
        }
        let mut unlabelled = Shelf::default();
        if ctx.is_global_zero() {
            let exists =
                |kept: &KeptCheckpoint| ctx.checkpoint_path(&kept.name).is_some_and(|path| path.exists());
            let is_labelled = |kept: &KeptCheckpoint| self.shelf.kept.iter().any(|own| own.name == kept.name);
            unlabelled.kept =
                remembered.kept.into_iter().filter(|kept| exists(kept) && !is_labelled(kept)).collect();
            if self.shelf.best.is_none() {
                unlabelled.best = self.unlabelled_best(ctx, &monitor, remembered.best.as_ref());
            }
        }
        let Shelf { kept, best } = ctx.broadcast(unlabelled)?;
        self.unlabelled = kept.iter().map(|kept| kept.name.clone()).collect();
        kept.into_iter().for_each(|kept| self.shelf.insert(kept));
        self.shelf.best = self.shelf.best.take().or(best);
        if let (Some(lost), None, true) =
            (remembered.best, &self.shelf.best, ctx.is_global_zero() && ctx.options().enable_checkpointing)
        {
            let KeptCheckpoint { name, step, .. } = lost;
            tracing::warn!(
                "the run's `{name}` of step {step} is not at hand, so the next score counts as the best"
            );
        }
        Ok(())
    }

    /// A `best` of the first release, of another monitor or of a hook still has its metrics to tell its score.
    fn unlabelled_best(
        &self,
        ctx: &Context,
        monitor: &Monitor,
        remembered: Option<&KeptCheckpoint>,
    ) -> Option<KeptCheckpoint> {
        let name = self.names.best.clone()?;
        let saved = Checkpoint::open(ctx.checkpoint_path(&name).filter(|path| path.exists())?).ok()?;
        let (progress, step) = (saved.progress(), saved.progress().global_step());
        remembered.filter(|best| best.name == name && best.step == step).cloned().or_else(|| {
            let epoch = progress.epoch().saturating_sub((progress.step_in_epoch() == 0).into());
            Some(KeptCheckpoint { name, epoch, step, score: Some(saved.metrics()?.get(monitor.name())?) })
        })
    }
}
