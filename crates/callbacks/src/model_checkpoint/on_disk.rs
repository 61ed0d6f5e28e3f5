//! Finds the checkpoints that a callback already has when a run starts or resumes.

use std::path::PathBuf;

use anyhow::Result;
use fulmen_core::Context;
use fulmen_core::checkpoint::Checkpoint;
use fulmen_core::internal::{Label, callback_key, checkpoint_exists, labelled_checkpoints};
use fulmen_core::metrics::Monitor;

use super::top_k::TopK;
use super::{DEFAULT_METRIC, KeptCheckpoint, ModelCheckpoint};

impl ModelCheckpoint {
    /// Rebuilds the top k and the best from the run folder, since the saved state may be out of date.
    pub(super) fn scan_run_folder(&mut self, ctx: &Context) -> Result<()> {
        let (on_disk, from_state) = (labelled_checkpoints(ctx)?, std::mem::take(&mut self.top_k));
        let monitor = self.monitor.clone().unwrap_or_else(|| Monitor::min(DEFAULT_METRIC));
        for (name, step, Label { owner, epoch, score }) in on_disk {
            let is_own_score = score.as_ref().is_some_and(|(scored_in, _)| *scored_in == monitor);
            let kept = KeptCheckpoint { name, epoch, step, score: score.map(|(_, score)| score) };
            match owner {
                Some(owner) if owner == callback_key(ctx) => self.top_k.insert(kept),
                Some(_) => _ = self.names.taken.insert(kept.name),
                None if is_own_score && self.names.best.as_ref() == Some(&kept.name) => {
                    self.top_k.best = Some(kept)
                }
                None => {}
            }
        }
        let mut unlabelled = TopK::default();
        if ctx.is_global_zero() {
            let exists = |kept: &KeptCheckpoint| saved_path(ctx, &kept.name).is_some();
            let is_labelled = |kept: &KeptCheckpoint| self.top_k.kept.iter().any(|own| own.name == kept.name);
            unlabelled.kept =
                from_state.kept.into_iter().filter(|kept| exists(kept) && !is_labelled(kept)).collect();
            if self.top_k.best.is_none() {
                unlabelled.best = self.unlabelled_best(ctx, &monitor, from_state.best.as_ref());
            }
        }
        let TopK { kept, best } = ctx.broadcast(unlabelled)?;
        self.unlabelled = kept.iter().map(|kept| kept.name.clone()).collect();
        kept.into_iter().for_each(|kept| self.top_k.insert(kept));
        self.top_k.best = self.top_k.best.take().or(best);
        if let (Some(lost), None, true) =
            (from_state.best, &self.top_k.best, ctx.is_global_zero() && ctx.options().enable_checkpointing)
        {
            let KeptCheckpoint { name, step, .. } = lost;
            tracing::warn!(
                "the run's `{name}` of step {step} is not at hand, so the next score counts as the best"
            );
        }
        Ok(())
    }

    /// A `best` that has no label for this monitor, because the first release, another monitor or a hook
    /// saved it. Its score is read from its metrics.
    fn unlabelled_best(
        &self,
        ctx: &Context,
        monitor: &Monitor,
        from_state: Option<&KeptCheckpoint>,
    ) -> Option<KeptCheckpoint> {
        let name = self.names.best.clone()?;
        let saved = Checkpoint::open(saved_path(ctx, &name)?).ok()?;
        let (progress, step) = (saved.progress(), saved.progress().global_step());
        from_state.filter(|best| best.name == name && best.step == step).cloned().or_else(|| {
            let epoch = progress.epoch().saturating_sub((progress.step_in_epoch() == 0).into());
            Some(KeptCheckpoint { name, epoch, step, score: Some(saved.metrics()?.get(monitor.name())?) })
        })
    }
}

fn saved_path(ctx: &Context, name: &str) -> Option<PathBuf> {
    ctx.checkpoint_path(name).filter(|path| checkpoint_exists(path).unwrap_or(false))
}
