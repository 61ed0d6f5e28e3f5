//! Resumes from a checkpoint. The checkpoint supplies what happened in training, and the program the rest.

use std::collections::BTreeSet;

use anyhow::ensure;

use super::Training;
use crate::checkpoint::{Checkpoint, LAST, RunState, RunStorage, listing, run_around, storage_of};
use crate::error::{Error, Result, guard};
use crate::metrics::Aggregator;
use crate::requests::{Requests, StopRequest};
use crate::run::RunFolder;
use crate::state::TensorSource;

impl Training<'_> {
    pub(super) fn resume(&mut self, mut checkpoint: Checkpoint) -> Result<()> {
        self.restore(&mut checkpoint)?;
        if self.run.mesh().is_joining() {
            return Ok(());
        }
        if self.run.ctx.is_global_zero() {
            let step = self.run.ctx.progress.global_step;
            tracing::info!("resuming from {} at step {step}", checkpoint.path.display());
        }
        self.adopt(&checkpoint)
    }

    /// Makes the checkpoint this folder's `last`. The logs are about to be rewound to it, so a rerun after a
    /// kill must find it, and not a later one.
    fn adopt(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let (mut is_saved, step) = (false, self.run.ctx.progress.global_step);
        let folder = self.run.recorder.folder.as_ref().filter(|_| self.writer.is_some());
        let storage = folder.map(RunFolder::storage);
        if let (Some(writer), Some(storage)) = (&mut self.writer, &storage) {
            if storage.holds(&checkpoint.path) {
                is_saved = storage.repair(checkpoint)?;
            } else if let Some(source) = run_around(&checkpoint.path) {
                writer.follow(storage_of(&source)?.as_ref());
                // So that a kill does not lose its `best`.
                storage.set_source(Some(&source), step)?;
            }
        }
        self.flags.is_saved = self.run.mesh().broadcast(is_saved)?;
        if !self.flags.is_saved {
            self.save(Requests { checkpoints: [LAST.to_owned()].into(), ..Requests::default() })?;
        }
        self.wait_for_writer()?;
        storage.map_or(Ok(()), |storage| inherit_best(storage.as_ref(), step))
    }

    /// Restores everything but the weights and the progress, which the run started with.
    fn restore(&mut self, checkpoint: &mut Checkpoint) -> Result<()> {
        let source = checkpoint.take_tensor_source()?;
        let Some(state) = checkpoint.record.run.take() else {
            let reason = "it holds only weights and cannot be resumed; \
                          load it with `checkpoint::Load` in `configure_model`";
            return Err(Error::checkpoint(&checkpoint.path, reason));
        };
        guard(|| self.restore_optimization(&state, &source, checkpoint)).map_err(|cause| {
            Error::unwrap_or(cause, |cause| Error::checkpoint(&checkpoint.path, format!("{cause:#}")))
        })?;
        self.warn_of_changes(state.settings.as_ref(), &checkpoint.path);
        self.warn_of_constants(&state.constants);
        self.warn_of_shared_names(&state);
        self.stop_requests = self.surviving_stop_requests(&state);
        self.run.ctx.metrics = state.metrics;
        if self.run.ctx.is_global_zero() {
            self.run.ctx.metrics.note_resume();
            self.epoch_values = Aggregator::from_parts(state.epoch_sums);
        }
        self.flags.epoch_has_started = state.epoch_has_started;
        self.flags.has_validated = state.has_validated;
        self.feed
            .set_halvings(state.halvings.filter(|_| self.run.ctx.options.auto_micro_batches).unwrap_or(0));
        (self.validated_at, self.unfinished) = (state.validated_at, state.unfinished);
        self.elapsed_before = self.run.ctx.progress.elapsed;
        self.run.hooks.load(&mut self.run.ctx, state.callbacks, &source)?;

        // Callbacks may have withdrawn their requests, and the next save must not hold those any more.
        self.run.ctx.requests = self.merge_requests()?;
        for StopRequest { owner, reason } in
            self.stop_requests.iter().filter(|_| self.run.ctx.is_global_zero())
        {
            let owner = owner
                .as_deref()
                .filter(|key| !key.is_empty())
                .map_or("a hook".to_owned(), |key| format!("`{key}`"));
            tracing::info!("{owner} has asked this run to stop ({reason}); change or remove it to train on");
        }
        Ok(())
    }

    /// The requests to stop whose callbacks the run still has.
    fn surviving_stop_requests(&self, state: &RunState) -> Vec<StopRequest> {
        let current_hook = &self.run.ctx.current_hook;
        let ownerless = state.stop_request.clone().map(|reason| StopRequest { owner: None, reason });
        let mut requests = state.stop_requests.clone().unwrap_or_else(|| ownerless.into_iter().collect());
        let has_all_callbacks = state.callbacks.keys().all(|key| current_hook.has(key));
        requests
            .retain(|request| request.owner.as_ref().map_or(has_all_callbacks, |key| current_hook.has(key)));
        requests
    }

    /// Callbacks that share a name get their states by order, so adding or removing one may give another the wrong
    /// state.
    fn warn_of_shared_names(&self, state: &RunState) {
        let Some(earlier) = &state.listeners else { return };
        let name = |key: &String| key.split_once('#').map_or(key.clone(), |(name, _)| name.to_owned());
        for wanted in state.callbacks.keys().map(name).collect::<BTreeSet<_>>() {
            let [before, now] = [earlier, &self.run.ctx.current_hook.keys]
                .map(|keys| keys.iter().filter(|key| name(key) == wanted).count());
            if before != now && before.min(now) > 0 {
                self.run.mesh().warn(format_args!(
                    "the run had {before} callbacks named `{wanted}` and now has {now}, which get their states in order"
                ));
            }
        }
    }

    /// A checkpoint of the first release does not tell a hook's changes from the task's choices, so all are kept.
    fn restore_overrides(&mut self, state: &RunState) -> Result<()> {
        let ctx = &mut self.run.ctx;
        let saved_rate =
            state.phases[0].forced_factor.map(|factor| factor * ctx.engine.phases[0].main_rate());
        if let Some(overrides) = state.overrides.clone() {
            ctx.overrides.inherit(
                overrides,
                &mut ctx.engine.model,
                &mut ctx.engine.phases,
                &ctx.current_hook,
            )?;
            if let Some(rate) = ctx.overrides.fixed_rate().filter(|_| ctx.is_global_zero()) {
                tracing::info!("a hook keeps the learning rate at {rate}, whatever the optimizer's own is");
            }
            return Ok(());
        }
        let now = BTreeSet::from_iter(ctx.frozen());
        ctx.set_frozen(&state.frozen)?;
        if saved_rate.is_some() {
            ctx.set_learning_rate(saved_rate)?;
        }
        if let Some(path) = now.symmetric_difference(&state.frozen.iter().cloned().collect()).next() {
            self.run.mesh().warn(format_args!(
                "the checkpoint decides what is frozen, and differs from this run in `{path}`; \
                 use `freeze` or `unfreeze` in `on_fit_start` to change that"
            ));
        }
        Ok(())
    }

    fn restore_optimization(
        &mut self,
        state: &RunState,
        source: &TensorSource,
        checkpoint: &mut Checkpoint,
    ) -> anyhow::Result<()> {
        const FIX: &str = "change that back to resume, or start a new run from its weights";
        let ctx = &mut self.run.ctx;
        let (seed, data) = (ctx.options.seed, self.feed.loader.size());
        ensure!(
            state.seed == seed,
            "it was saved with seed {}, and the seed is now {seed}; {FIX}",
            state.seed
        );
        ensure!(
            state.training_data == data,
            "its training dataset had {}, and now has {data}; {FIX}",
            state.training_data
        );
        if let (Some(saved), Some(now)) = (&state.data_fingerprint, &self.feed.loader.fingerprint) {
            ensure!(saved == now, "its training data has changed, from {saved} to {now}; {FIX}");
        }
        if state.data_fingerprint == self.feed.loader.fingerprint {
            self.feed.bookmarks = state.bookmarks.clone();
        }
        let saved: Vec<_> = state.phases.iter().map(|phase| &phase.name).collect();
        let present: Vec<_> = ctx.engine.phases.iter().map(|phase| &phase.name).collect();
        ensure!(
            saved == present,
            "it was saved with the phases {saved:?}, and they are now {present:?}; {FIX}"
        );

        self.restore_overrides(state)?;
        self.run.ctx.engine.load_state(state, source, checkpoint)
    }
}

/// Takes over the best checkpoints that the run's source had by `step`, if it has one.
fn inherit_best(storage: &dyn RunStorage, step: u64) -> Result<()> {
    let Some(source) = storage.source_at(step) else { return Ok(()) };
    let (source, own) = (storage_of(&source)?, storage.list());
    for name in listing::best_by(source.as_ref(), step).iter().filter(|name| !own.contains(name)) {
        storage.import(source.as_ref(), name)?;
    }
    source.require_no_outage()?;
    storage.set_source(None, step)
}
